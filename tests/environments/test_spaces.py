"""Every Gymnasium space of a fixed size, as an observation and as an action."""

import copy
import json
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from in_process import LocalRun, Scripted, registered
from millpond import Branching, ConfigError, EnvError, load_policy, make_vector, train
from millpond.cli import env_report
from millpond_core.data.tree import flatten, map_tree
from millpond_core.policies.base import make_policy
from millpond_core.policies.files.policy_file import save_policy
from millpond_core.policies.settings import ActorCriticSettings, SquashedGaussianSettings
from millpond_core.policies.spaces.supported import Spaces
from random_spaces import PLUGIN, Sampling, random_space

UNIT = spaces.Box(-1, 1, (1,))
TWO = spaces.Discrete(2)
HUGE = np.finfo(np.float32).max


def sampling(observation, action, mode=None):
    """Registers an environment that fails on an action outside its space."""

    def make():
        return Sampling(copy.deepcopy(observation), action)

    if mode is None:
        return registered(make)
    return registered(lambda lanes: SyncVectorEnv([make] * lanes, autoreset_mode=mode), vector=True)


@pytest.mark.parametrize("seed", range(24))
def test_random_nested_spaces_are_trained_on_and_the_saved_policy_acts_alike(seed, tmp_path):
    rng = np.random.default_rng(seed)
    observation, action = random_space(rng), random_space(rng)
    mode = [None, None, None, *AutoresetMode][seed // 2 % 6]
    run = LocalRun(
        sampling(observation, action, mode),
        ["ppo", "impala"][seed % 2],
        policy__hidden=[8],
        policy__normalize_obs=seed % 3 == 0,
        policy__core="gru" if seed % 8 == 0 else None,
    )
    before = copy.deepcopy(run.policy)
    assert all(math.isfinite(each["policy_loss"]) for each in run.train(2))
    assert not before.critic[2].bias.equal(run.policy.critic[2].bias)
    has_no_choice = getattr(action, "n", None) == 1 and isinstance(action, spaces.Discrete)
    assert before.actor[2].bias.equal(run.policy.actor[2].bias) == has_no_choice

    save_policy(run.policy, tmp_path / "policy.safetensors")
    obs = map_tree(lambda column: torch.tensor(column[3]), run.collect()["obs"])
    results = []
    for policy in (run.policy, load_policy(tmp_path)):
        torch.manual_seed(0)
        results.append(policy.act(obs, policy.initial_state(8)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(("seed", "runner"), [(3, "sequential"), (8, "processes")])
def test_random_nested_spaces_go_through_real_services(seed, runner, tmp_path):
    keys = {"env.kwargs.seed": seed, "env.lanes": 4, "actor.runner": runner}
    keys |= {"learners.main.batch_size": 128}
    summary = train(
        {}, env="RandomSpaces", steps=256, overrides=keys, plugins=[PLUGIN], out=tmp_path
    )
    assert summary["env_steps"] == 256
    assert "rebuilding" not in (tmp_path / "logs/actor-0.log").read_text()


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_nested_observations_are_recorded_by_name(mode):
    def obs(env):
        return env.steps, {7: (np.int64(1), np.float32([env.steps])), "none": ()}

    choice = spaces.OneOf([spaces.Discrete(2, start=4), spaces.Box(0, 9, (1,))])
    space = spaces.Tuple([spaces.Discrete(9), spaces.Dict({7: choice, "none": spaces.Tuple([])})])

    def make():
        return Scripted(space, TWO, obs, lambda env, _: (obs(env), 0, env.steps == 2, False, {}))

    name = registered(make)
    if mode:
        name = registered(lambda n: SyncVectorEnv([make] * n, autoreset_mode=mode), vector=True)
    with make_vector(name, 1) as vector:
        vector.reset(0)
        vector.step([0])
        final = map_tree(np.ndarray.tolist, vector.step([0]).next_obs)
    assert flatten(final) == {
        ("0",): [2],
        ("1", "7", "index"): [1],
        ("1", "7", "0"): [4],
        ("1", "7", "1"): [[2]],
    }


def test_a_vector_takes_nested_actions_as_tuples_or_by_name_and_checks_each():
    seen = []
    action = spaces.Tuple([spaces.MultiDiscrete([3], dtype=np.int8), spaces.Box(0, 1, ())])

    def step(env, given):
        seen.append(given)
        return 0, 0, False, False, {}

    with make_vector(registered(lambda: Scripted(TWO, action, lambda _: 0, step)), 1) as vector:
        vector.reset(0)
        vector.step(([[2]], [5.0]))
        vector.step({"0": [[1]], "1": [0.5]})
        with pytest.raises(EnvError, match='action "0" of lane 0 is'):
            vector.step(([[3]], [0.0]))
        with pytest.raises(EnvError, match='lacks "1"'):
            vector.step({"0": [[1]]})
    assert [(a.tolist(), str(a.dtype), b.item(), str(b.dtype)) for a, b in seen] == [
        ([2], "int8", 1.0, "float32"),
        ([1], "int8", 0.5, "float32"),
    ]


@pytest.mark.parametrize("algorithm", ["ppo", "impala"])
def test_each_part_of_a_nested_action_is_learnt(algorithm):
    action = spaces.Dict(
        pair=spaces.Tuple([spaces.Discrete(3, start=5), spaces.MultiBinary(2)]),
        either=spaces.OneOf([TWO, spaces.Box(15, 30, (1,))]),
    )

    def step(env, given):
        (number, bits), (index, chosen) = given["pair"], given["either"]
        reward = (number == 7) + bits[0] - bits[1] + (index == 1 and chosen[0] > 24)
        return 0, float(reward), True, False, {}

    name = registered(lambda: Scripted(TWO, action, lambda _: 0, step))
    run = LocalRun(name, algorithm, learners__main__learning_rate=0.01, policy__hidden=[8])
    assert run.train(20 if algorithm == "ppo" else 70)[-1]["reward"] > 2.5


def test_the_log_probability_and_entropy_of_a_one_of_worked_by_hand():
    action = spaces.Tuple([TWO, spaces.OneOf([spaces.Discrete(4), UNIT])])
    policy = make_policy(ActorCriticSettings(), Spaces(UNIT, action))
    taken = {"index": torch.tensor([0, 1]), "0": torch.tensor([3, 3]), "1": torch.ones(2, 1)}
    batch = {"obs": torch.zeros(2, 1), "action": {"0": torch.tensor([0, 1]), "1": taken}}
    log_prob, entropy, _ = policy.evaluate(batch)  # Every output is 0 on an input of 0.
    normal = -0.5 * math.log(2 * math.pi)
    assert log_prob.tolist() == pytest.approx([math.log(1 / 16), math.log(1 / 4) + normal - 0.5])
    assert entropy[0].item() == pytest.approx(math.log(4) + (math.log(4) + 0.5 - normal) / 2)


@pytest.mark.parametrize(
    ("low", "high", "keys", "mean", "deviation"),
    [
        (15, 30, {}, 22.5, 7.5),
        (-0.001, 0.003, {}, 0.001, 0.002),
        (2e6, 4e6, {}, 3e6, 1e6),
        (15, np.inf, {}, 16, 1),
        (-HUGE, -4, {}, -5, 1),
        (-5, 1e9, {}, 0, 1),
        (-HUGE, HUGE, {}, 0, 1),
        (15, 30, {"scale_actions": False}, 0, 1),
    ],
)
def test_exploration_starts_inside_a_box(low, high, keys, mean, deviation):
    torch.manual_seed(0)
    policy = make_policy(ActorCriticSettings(**keys), Spaces(UNIT, spaces.Box(low, high, (1,))))
    obs = torch.zeros(4000, 1)
    action, fields, _ = policy.act(obs, {})
    assert action.mean().item() == pytest.approx(mean, abs=0.05 * deviation)
    assert action.std().item() == pytest.approx(deviation, rel=0.05)
    scored = policy.evaluate({"obs": obs, "action": action}).log_prob
    torch.testing.assert_close(scored, fields["log_prob"], rtol=0, atol=1e-5)


def test_sac_refuses_bounds_that_count_as_none():
    with pytest.raises(ConfigError, match="count as none: declare"):
        make_policy(SquashedGaussianSettings(), Spaces(UNIT, spaces.Box(-HUGE, HUGE, (1,))))


def test_the_description_of_a_large_box_is_small_and_holds_the_box():
    by_channel = np.broadcast_to(np.float32([255, 255, 255, 10]), (480, 640, 4))
    by_pixel = np.random.default_rng(0).uniform(1, 2, by_channel.shape).astype(np.float32)
    text = Spaces(spaces.Box(0, by_channel), TWO).to_json()
    assert json.loads(text)["observation"]["high"] == [[[255, 255, 255, 10]]]
    assert Spaces.from_json(text).observation == spaces.Box(0, by_channel)
    text = Spaces(spaces.Box(0, by_pixel), TWO).to_json()
    assert len(text) < 100_000
    assert (Spaces.from_json(text).observation.high >= by_pixel).all()
    assert Spaces.from_json(text).to_json() == text


@pytest.mark.parametrize("mode", [None, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("unusable", [spaces.Text(9), spaces.Sequence(TWO)], ids=str)
def test_an_entry_that_cannot_be_used_is_named_with_a_cure_that_works(unusable, mode):
    name = sampling(spaces.Dict(x=UNIT, task=spaces.Dict(words=unusable, n=TWO)), TWO, mode)
    cure = r'"task.words" is a \w+, .* env.drop_obs = \["task.words"\]'
    with pytest.raises(ConfigError, match=cure):
        LocalRun(name)
    with pytest.raises(ConfigError, match=cure):
        env_report.try_env(name, {}, 5)
    columns = LocalRun(name, env__drop_obs=["task.words"]).collect()
    assert flatten(columns["obs"]).keys() == {("x",), ("task", "n")}
    with pytest.raises(ConfigError, match='did you mean "task.words"'):
        LocalRun(name, env__drop_obs=["task.word"])


def test_entries_are_dropped_from_envpool_and_from_a_library(gallery):
    with make_vector("MiniGrid-Empty-5x5-v0", 2, backend="envpool", drop_obs=["mission"]) as vector:
        vector.reset(0)
        assert all(vector.step([0, 1]).obs.keys() == {"direction", "image"} for _ in range(110))
    with make_vector("Gallery", 1, library=gallery) as vector:
        whole = copy.deepcopy(vector.reset(0))
    with make_vector("Gallery", 1, library=gallery, drop_obs=["ducks"]) as vector:
        del whole["ducks"]
        np.testing.assert_equal(vector.reset(0), whole)


@pytest.mark.parametrize(
    ("both", "reason"),
    [
        (Spaces(spaces.Text(3), TWO), "the observation is a Text, .*TransformObservation"),
        (Spaces(TWO, spaces.Tuple([spaces.Text(3)])), 'action "0" is a Text, .*TransformAction'),
        (Spaces(TWO, spaces.Dict(a=Branching({"b": None}))), "must be the whole action"),
        (Spaces(spaces.Dict(), TWO), "holds nothing"),
    ],
)
def test_other_spaces_are_refused_by_name(both, reason):
    with pytest.raises(ConfigError, match=reason):
        both.to_json()


def test_an_observation_outside_a_discrete_space_is_reported_unless_it_is_never_used(caplog):
    def showing(first, final):
        space = spaces.Dict(cue=spaces.Discrete(2, dtype=np.uint8))

        def step(env, action):
            return {"cue": final}, 0, True, False, {}

        return registered(lambda: Scripted(space, TWO, lambda _: {"cue": first}, step))

    LocalRun(showing(first=1, final=2)).train(1)
    assert not caplog.messages
    LocalRun(showing(first=256, final=0)).train(2)
    assert [each[:52] for each in caplog.messages] == [
        'observation "cue" is 256, which is outside Discrete('
    ]
