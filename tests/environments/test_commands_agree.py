"""`evaluate` and `check-env` beside `train`, repeatable seeds, and warnings of waste."""

import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import millpond
from in_process import LocalRun, Scripted, registered
from millpond import ConfigError
from millpond.cli import env_report
from millpond.config import sources
from millpond.config.config import Config
from millpond.launch import evaluation
from millpond_actor.evaluate import Contestant
from millpond_actor.settings import ActorSettings, EnvSettings
from millpond_core.system.run_folder import show_return
from millpond_learner.reporting.waste import WasteWatch
from support import ROOT, run_command

TWO = spaces.Discrete(2)
GLOBAL_CHANCE = ROOT / "tests/plugins/global_chance.py"


def lasting(length, action=TWO):
    def step(env, _):
        return 0, 0.01, env.steps == length(env), False, {}

    return Scripted(TWO, action, lambda _: 0, step)


def player(name, lanes, **keys):
    policy = LocalRun(name, env__lanes=lanes).policy
    return Contestant(policy, EnvSettings(id=name, lanes=lanes), ActorSettings(), 0, True, **keys)


def test_a_vector_is_evaluated_and_checked_with_the_runs_own_lanes(tmp_path):
    def teams(lanes):
        assert lanes == 48
        return SyncVectorEnv([lambda: lasting(lambda _: 4)] * lanes)

    name = registered(teams, vector=True)
    result = player(name, 48).evaluate(20)
    assert (result["episodes"], result["cut_episodes"]) == (20, 0)
    assert evaluation.describe(result).startswith("mean return 0.0400 (")
    report = env_report.try_env(name, {"env.lanes": 48}, 5)
    assert not any("render" in note for note in report["notes"])


def test_check_env_takes_its_lanes_from_a_config_unless_told_otherwise():
    for flags, lanes in ((), 64), (("--lanes=8",), 8):
        code, output = run_command("check-env", "cartpole", "--length=5", "--json", *flags)
        assert (code, json.loads(output)["lanes"]) == (0, lanes)


def test_an_episode_that_never_ends_is_cut_and_reported(caplog):
    def length(env):
        return 2 if env.np_random_seed % 2 else None

    result = player(registered(lambda: lasting(length)), 2, max_steps=50).evaluate(7)
    cut = result["cut_episodes"]
    assert (result["episodes"], 0 < cut < 7) == (7, True)
    assert result["mean_length"] == pytest.approx((50 * cut + 2 * (7 - cut)) / 7)
    assert caplog.messages[0].startswith(f"{cut} of 7 episodes had not ended after 50 steps")
    assert evaluation.describe(result).endswith(f"of which {cut} were cut short")


def test_a_missing_final_observation_is_named():
    class Forgetful(SyncVectorEnv):
        def step(self, actions):
            return *super().step(actions)[:4], {}

    def make(lanes):
        envs = [lambda: lasting(lambda _: 2)] * lanes
        return Forgetful(envs, autoreset_mode=AutoresetMode.SAME_STEP)

    name = registered(make, vector=True)
    with pytest.raises(ConfigError, match=r'has no info\["final_obs"\]: put') as raised:
        LocalRun(name).collect()
    assert env_report.try_env(name, {"env.lanes": 2}, 5)["problems"] == [str(raised.value)]


def test_check_env_accepts_a_deterministic_game_and_extreme_bounds():
    huge = np.finfo(np.float64).max
    unbounded = registered(lambda: lasting(lambda _: 3, spaces.Box(-huge, huge, (1,), np.float64)))
    for name in ("CliffWalking-v1", "Blackjack-v1", unbounded):
        assert env_report.try_env(name, {"env.lanes": 8}, 40)["problems"] == []


def test_check_env_refuses_a_policy_that_train_would():
    report = env_report.try_env("cartpole-dqn", {"env.id": "Pendulum-v1", "env.lanes": 1}, 5)
    assert "needs Discrete actions" in report["problems"][0]


def test_a_small_return_keeps_three_digits():
    values = [0, 0.04, -0.5, 1, 9.876, 475, -1234.56, 3e-7]
    shown = ["0.0", "0.0400", "-0.500", "1.00", "9.88", "475.0", "-1234.6", "3.00e-07"]
    assert list(map(show_return, values)) == shown


@pytest.mark.parametrize("workers", [1, 2])
def test_a_seed_gives_identical_weights_also_with_the_global_generators(workers, tmp_path):
    keys = {"env.lanes": 4, "tables.paths.max_lag": 0, "learners.main.batch_size": 128}
    options = {"overrides": keys | {"actor.workers": workers}, "plugins": [GLOBAL_CHANCE]}
    for name in "ab":
        millpond.train({}, env="GlobalChance", steps=256, out=tmp_path / name, **options)
    weights = [millpond.load_policy(tmp_path / name).state_dict() for name in "ab"]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    results = [evaluation.evaluate(tmp_path / "a", 4, seed, True) for seed in (1, 1, 2)]
    assert results[0] == results[1] != results[2]


@pytest.mark.parametrize(
    ("preset", "overrides", "share"),
    [
        ("cartpole", {"env.lanes": 65_536}, "94%"),
        ("cartpole", {"env.lanes": 4096}, None),
        ("cartpole", {"env.lanes": 1500, "tables.paths.max_lag": 0}, "32%"),
        ("cartpole", {"env.lanes": 48, "tables.paths.max_lag": 0}, None),
        ("cartpole", {"env.lanes": 256, "policy.core": "gru"}, "50%"),
        ("cartpole", {"env.lanes": 65_536, "tables.paths.max_lag": "none"}, None),
        *[(preset, {"env.id": "Any-v0"}, None) for preset in sources.presets()],
    ],
    ids=str,
)
def test_a_config_that_must_waste_steps_says_so(preset, overrides, share):
    warning = Config.parse(sources.read(preset, overrides)).foreseen_waste("main")
    assert f"about {share} will be dropped" in warning if share else warning is None


def test_waste_that_only_shows_in_the_run_is_warned_of_ever_less_often(caplog):
    watch = WasteWatch("paths")
    warned_at = []
    for update in range(100):
        stale = max(update - 20, 0) * 25 + update
        watch.add({"updates": update, "env_steps": update * 74, "dropped_steps": {"stale": stale}})
        warned_at += [update] * (len(caplog.messages) - len(warned_at))
    assert warned_at == [30, 50, 90]
    assert caplog.messages[0].startswith('table "paths" drops 26% of its steps as stale')


def test_train_shows_its_services_warnings_and_the_learner_says_how_it_reads_its_input(tmp_path):
    code, output = run_command(
        "train", "cartpole", "--set=env.lanes=8192", "--steps=4096", "--out", tmp_path
    )
    assert code == 0, output
    assert output.count("warning from learner: with env.lanes = 8,192, an actor makes") == 1
    log = (tmp_path / "logs/learner.log").read_text()
    assert "input obs is float32[4], flat numbers, standardised" in log


def test_check_env_names_a_chunk_that_the_server_would_refuse():
    def problems(lanes):
        overrides = {"env.lanes": lanes, "server.max_decoded_bytes": 20_000}
        return env_report.try_env("CartPole-v1", overrides, 32)["problems"]

    assert problems(2) == []
    (problem,) = problems(64)
    assert problem.endswith("is 20,000: lower env.lanes or actor.chunk_length")


def test_a_key_of_another_kind_is_named_as_that():
    with pytest.raises(ConfigError, match='algorithm "ppo" has it, but "impala" does not. Take it'):
        Config.parse(sources.read("cartpole", {"learners.main.algorithm": "impala"}))


def test_train_raises_a_config_error_if_an_actor_refuses_the_config(tmp_path):
    overrides = {"env.drop_obs": ["mission"]}
    with pytest.raises(ConfigError, match='actor-0 exited with 2(.|\n)*env.drop_obs has "mission"'):
        millpond.train("cartpole", overrides=overrides, out=tmp_path, progress=False)


def test_a_snapshot_has_the_generator_of_an_emulator_that_must_be_asked_for_it():
    class Emulator(Scripted):
        def clone_state(self, include_rng=False):
            return self.np_random if include_rng else None

        def restore_state(self, state):
            self.np_random = state or self.np_random

    def step(env, _):
        return env.np_random.integers(2), 0, False, False, {}

    name = registered(lambda: Emulator(TWO, TWO, lambda _: 0, step))
    report = env_report.try_env(name, {"env.lanes": 2}, 32)
    assert (report["abilities"]["snapshots"], report["problems"]) == (True, [])
