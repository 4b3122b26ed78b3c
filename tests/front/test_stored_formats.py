"""Files of every format version stay in tests/cases, and must keep opening."""

import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import tomlkit
import torch
from gymnasium.spaces import Box
from prometheus_client import CollectorRegistry

from millpond import ConfigError, PathTable, Server, WindowTable, load_policy, open_snapshot, train
from millpond.config import sources
from millpond.config.config import Config, parse_tables
from millpond.launch import evaluation
from millpond.launch.folders import open_run_folder
from millpond.launch.placement import make_tables
from millpond.launch.resuming import (
    read_config,
    read_for_server,
    saved_config,
    with_saved_architecture,
)
from millpond.snapshots import find_snapshot
from millpond_actor.loop import run_actor
from millpond_core.client.run import RunClient
from millpond_core.data.tree import flatten, map_tree
from millpond_core.migrations import migrate_checkpoint, migrate_policy, migrate_snapshot
from millpond_core.policies.files.policy_file import save_policy
from millpond_core.policies.settings import IMAGE_KEYS
from millpond_core.policies.spaces import images
from millpond_core.policies.spaces.supported import Spaces
from millpond_core.system.plugins import load_plugins
from millpond_core.system.run_info import read_environment
from millpond_learner.algorithms.factory import make_algorithm
from millpond_learner.algorithms.optimizer import optimizers_of
from millpond_learner.loop import run_learner
from millpond_learner.saving.checkpoint import load_newest_checkpoint
from millpond_learner.saving.saver import restore_run
from millpond_replay.snapshots.contents import read_run
from numbered import Numbered, stored_windows, whole_lengths
from support import ROOT, eventually, lines_of, run_command, table_status

CASES = ROOT / "tests/cases"
STORED_RUNS = ROOT / "tests/plugins/stored_runs.py"

RUN = CASES / "run-format-1"


def test_a_format_1_config_keeps_its_meaning():
    config = Config.parse(sources.read(RUN / "config.toml"))
    assert (config.policy.hidden, config.run.until_return) == ((8,), None)
    assert config.learners["main"].learning_rate == 0.01


def test_a_format_1_policy_still_balances_the_pole():
    assert evaluation.evaluate(RUN, episodes=5, seed=0, deterministic=True)["mean_return"] > 400


def test_a_format_1_checkpoint_is_resumed(tmp_path, serve, launch):
    run = shutil.copytree(CASES / "resumable-format-1", tmp_path / "run")
    before = (run / "metrics.jsonl").read_text().splitlines()
    steps = json.loads(before[-1])["env_steps"]
    joining = (
        "--server",
        serve(WindowTable("windows", 5000, window=2, samples_per_insert=1)).server.address,
    )
    launch("actor", *joining)
    code, output = run_command(
        "learner", run / "config.toml", "--steps=1500", "--out", run, *joining
    )
    assert (code, f"resuming after {steps:,} steps" in output) == (0, True), output
    after = (run / "metrics.jsonl").read_text().splitlines()
    assert after[: len(before)] == before
    assert steps <= json.loads(after[len(before)])["env_steps"] < 1500
    assert json.loads(after[-1])["env_steps"] >= 1500


def test_a_format_1_snapshot_and_ledger_are_restored(tmp_path):
    """Of 50 steps a lane of `Numbered(2, width=100)`, whose writer was still there."""
    folder = shutil.copytree(CASES / "server-format-1", tmp_path / "run")
    tables = [
        WindowTable("windows", 80, window=3, alpha=1, scorer="events", archive_capacity=4),
        PathTable("paths", gamma=1, lam=1, whole_episodes=True),
    ]
    ids = Numbered(2).ids(0, 50)
    with (
        Server(tables, "127.0.0.1:0", out=folder, writer_grace_seconds=0) as server,
        RunClient(server.address) as client,
    ):
        eventually(lambda: table_status(client)["ready_steps"] == 100)
        starts, lengths, _ = stored_windows(client)
        assert np.array_equal(starts, np.sort(ids[10:].ravel()))
        assert np.array_equal(lengths, whole_lengths(starts, 3, last=49))
        top = client.top_priorities("windows", 80)
        # One was given 5, and the four that have only now become ready got the highest so far.
        assert set(top["id"][top.info.priority == 5, 0].tolist()) == {20, *ids[48:].flat}
        assert table_status(client, "windows")["archive_fill_ratio"] == {"rare": 1}
        paths = next(client.sample("paths"))
        assert np.array_equal(np.sort(paths["id"]), np.sort(ids.ravel()))
        assert np.array_equal(paths.info.returns, whole_lengths(paths["id"].numpy(), 99, last=49))
        assert next(client.watch()) == (1, {"w": torch.ones(1)})
        assert client.reserve_seeds(1) == 7
    assert json.loads((folder / "replay-ledger.json").read_text())["epoch"] == 101


def test_a_lane_of_a_format_1_snapshot_goes_on_from_one_frame_to_a_later_one():
    def frame(kind, notes=(), arrays=(), table="w"):
        return {"kind": kind, "table": table, "notes": dict(notes), "arrays": dict(arrays)}

    tables = {"w": {"settings": {"kind": "window", "capacity": 6}}}
    frames = [
        frame("server", {"tables": tables}, {("run",): np.zeros(0, np.uint8)}, table=""),
        frame("windows", {"inserted": 6, "writers": []}),
        *(frame("steps", arrays={("next",): np.array(n)}) for n in ([2, 4], [0, 1], [0, 0])),
    ]
    _, _, *steps = migrate_snapshot(frames, version=1)
    assert [(each["arrays"]["flags",] & 1).tolist() for each in steps] == [[1, 1], [0, 1], [0, 0]]


def test_a_format_1_manifest_names_its_environment():
    environment = read_environment(CASES / "server-format-1")
    assert (environment.id, environment.lanes) == ("CartPole-v1", 64)


def test_a_format_3_policy_and_checkpoint_hold_the_same_weights():
    """Format 3 is the first with checksums."""
    run = CASES / "checksummed-format-3"
    checkpoint = load_newest_checkpoint(run)
    assert checkpoint["report"]["latest"]["env_steps"] == 64
    torch.testing.assert_close(load_policy(run).state_dict(), checkpoint["policy"], rtol=0, atol=0)


def test_a_saved_buffer_of_stable_baselines3_has_its_steps():
    """The JSON has each distinct row that the release drew from it."""
    buffer = pickle.loads((CASES / "release-4188ccb/sb3-buffer.pkl").read_bytes())
    rows = torch.cat([*buffer.sample(3000)[:5]], dim=1).unique(dim=0)
    assert rows.tolist() == json.loads((CASES / "release-4188ccb/sb3-buffer.json").read_text())
    assert buffer.size() == 24


def test_a_snapshot_of_format_3_names_the_run_as_its_config_does():
    run = CASES / "architecture-format-4"
    assert read_run(find_snapshot(run)).fingerprint == saved_config(run).fingerprint != ""
    assert len(open_snapshot(run)["windows"].sample(4)["obs"]["planes"]) == 4


def runs(*patterns):
    folders = sorted(each.parent for pattern in patterns for each in CASES.glob(pattern))
    return [pytest.param(each, id=str(each.relative_to(CASES))) for each in folders]


# These have a rule of each kind that version 1 had. The releases' runs were made from presets.
OF_THE_RULES = runs("rules-format-*/*/acts.json")
OF_THE_RELEASES = runs("release-*/*/acts.json")
PRESETS = {
    "ppo": "pendulum",
    "ppo-lstm": "cartpole-memory",
    "dqn": "cartpole-dqn",
    "sac": "pendulum-sac",
}


@pytest.fixture(autouse=True)
def _environments():
    load_plugins([STORED_RUNS])


@pytest.fixture
def _other_guesses(monkeypatch):
    """Has a new policy read images in a way that fits no stored one."""
    monkeypatch.setattr(images, "_guess", lambda *_: "flat")
    monkeypatch.setattr(images, "_guess_scale", lambda *_: 7.0)
    monkeypatch.setattr(images, "_guess_convolutions", lambda *_: ())


@pytest.fixture
def _other_presets(monkeypatch):
    """Changes the network, the table and the learner of each preset."""
    changed = {}
    for name in PRESETS.values():
        sections = sources.read(name, {"policy.activation": "elu", "learners.main.batch_size": 96})
        for table in sections["tables"].values():
            table |= {"gamma": 0.5} if table["kind"] == "path" else {"window": 7}
        changed[name] = tomlkit.dumps(sections)
    monkeypatch.setattr(sources, "presets", lambda: changed)


@pytest.mark.usefixtures("_other_guesses")
@pytest.mark.parametrize(
    "run", [*OF_THE_RULES, *OF_THE_RELEASES, *runs("architecture-format-4/acts.json")]
)
def test_a_saved_policy_acts_as_it_did(run, tmp_path):
    """acts.json has what the code that wrote each policy got from it, for one step or several."""
    acts = json.loads((run / "acts.json").read_text())
    save_policy(load_policy(run), tmp_path / "again.safetensors")
    for policy in map(load_policy, (run, tmp_path / "again.safetensors")):
        steps = acts if isinstance(acts, list) else [acts]
        state = policy.initial_state(len(steps[0]["action"]))
        for step in steps:
            obs = map_tree(torch.tensor, step["obs"])
            action, fields, state = policy.act(obs, state, deterministic=True)
            found = {"action": action}
            if "value" in step:
                found["value"] = fields["value"] if "value" in fields else policy.q_values(obs)
            expected = {key: torch.tensor(step[key]) for key in found}
            torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("run", OF_THE_RULES)
def test_a_saved_policy_is_evaluated_in_the_environment_that_it_had(run):
    assert evaluation.evaluate(run, episodes=2, seed=0, deterministic=True)["mean_return"] == 15


@pytest.mark.parametrize(
    "run", [*OF_THE_RELEASES, *runs("named-moments-*/config.toml", "stacked-*/config.toml")]
)
def test_a_learner_restores_all_of_a_checkpoint(run):
    """A part that was renamed, or was not restored, would be missing or have its first values."""
    job, policy = saved_config(run).job("main", run), load_policy(run)
    spaces = Spaces(policy.observation_space, policy.action_space)
    algorithm = make_algorithm(job, spaces, torch.device("cpu"), example=None)
    restore_run(job, algorithm)
    names = {name: each.parameter_names for name, each in optimizers_of(algorithm).items()}
    checkpoint = load_newest_checkpoint(run, names)
    restored = {"policy": algorithm.policy.state_dict(), "algorithm": algorithm.state_dict()}
    restored, saved = flatten(restored), flatten({key: checkpoint[key] for key in restored})
    torch.testing.assert_close(restored, saved, rtol=0, atol=0)
    for name, (mean, mean_square, steps) in checkpoint["algorithm"]["optimizer"]["moments"].items():
        assert mean.shape == mean_square.shape == policy.get_parameter(name).shape
        assert steps > 0


def test_the_critics_of_a_release_keep_their_values_and_their_moments():
    run = CASES / "release-4188ccb/sac"
    job, policy = saved_config(run).job("main", run), load_policy(run)
    spaces = Spaces(policy.observation_space, policy.action_space)
    sac = make_algorithm(job, spaces, torch.device("cpu"), example=None)
    restore_run(job, sac)
    with mock.patch(
        "millpond_learner.saving.checkpoint.migrate_checkpoint", lambda state, *_: state
    ):
        old = load_newest_checkpoint(run)["algorithm"]
    obs, action = torch.randn(5, 3), torch.rand(5, 1)
    for critic in (0, 1):
        layers = [v for k, v in old["_critics"].items() if k.startswith(f"towers.{critic}.")]
        by_name = {k: v for k, v in old["_critics"].items() if k.startswith(f"towers.{critic}.")}
        values = torch.cat([sac.critics.encoder(obs), action], 1)
        for number in range(0, len(layers), 2):
            weight, bias = (by_name[f"towers.{critic}.{number}.{k}"] for k in ("weight", "bias"))
            values = (values.relu() if number else values) @ weight.T + bias
        torch.testing.assert_close(sac.critics(obs, action)[critic], values[:, 0])
        mean = sac.critic_optimizer.state_dict()["moments"]["tower.0.weight"][0]
        assert mean[critic].equal(old["_critic_optimizer"]["moments"][critic * len(layers)][0])


def test_old_moments_go_to_the_parameters_in_their_order_and_a_users_state_stays_as_it_is():
    def migrated(algorithm):
        state = {"algorithm": algorithm, "report": {}}
        return migrate_checkpoint(state, 3, {"optimizer": ["b", "a"]})["algorithm"]

    built_in = {"_optimizer": {"moments": [1, 2]}, "_target": {"w": 3}}
    assert migrated(built_in) == {"optimizer": {"moments": {"b": 1, "a": 2}}, "target": {"w": 3}}
    own = {"_optimizer": {"state": {}, "param_groups": []}, "_target": {"w": 3}}
    assert migrated(own) == own


def test_a_learning_rate_may_become_a_schedule_when_a_run_is_resumed(tmp_path):
    folder = shutil.copytree(CASES / "release-4188ccb/ppo", tmp_path / "run")
    sections = sources.read_saved(folder)
    sections["learners"]["main"]["learning_rate"] = {"start": 0.004, "end": 0.004}
    resume(sections, folder, steps=192)
    assert lines_of(folder)[-1]["figures"]["learning_rate"] == 0.004


def resume(source, folder, steps):
    """Runs a server, a learner and an actor in this process. Each reads its config as it would."""
    overrides = {"run.steps": steps}
    sections = read_for_server(source, overrides, folder, folder)
    config = read_config(source, overrides, folder)
    with (
        ThreadPoolExecutor() as threads,
        Server(make_tables(sections, parse_tables(sections)), "127.0.0.1:0", out=folder) as server,
        RunClient(server.address, reconnect_timeout=0) as learner,
        RunClient(server.address, reconnect_timeout=0) as actor,
        open_run_folder("learner", folder, source, config),
    ):
        job = with_saved_architecture(config, folder).job("main", folder)
        learning = threads.submit(run_learner, learner, job, CollectorRegistry())
        acting = threads.submit(run_actor, actor, None, {"max_failures": 1}, CollectorRegistry())
        for each in as_completed([learning, acting], timeout=60):
            each.result()


def check_went_on(run, folder, steps):
    before, after = lines_of(run), lines_of(folder)
    assert after[: len(before)] == before
    assert [line["updates"] for line in after] == list(range(1, len(after) + 1))
    assert before[-1]["env_steps"] <= after[len(before)]["env_steps"]
    assert after[-1]["env_steps"] >= steps
    if (run / "snapshots").exists():  # The server's count goes on, so it began from the snapshot.
        assert after[-1]["inserted_steps"] >= steps
    old, new = load_policy(run), load_policy(folder)
    assert new.settings == old.settings
    assert any(not each.equal(old.state_dict()[name]) for name, each in new.named_parameters())


@pytest.mark.usefixtures("_other_presets")
@pytest.mark.parametrize("run", OF_THE_RELEASES)
def test_a_releases_run_is_resumed_under_a_preset_that_has_changed(run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    resume(PRESETS[run.name], folder, steps=192)
    check_went_on(run, folder, steps=192)


@pytest.mark.usefixtures("_other_guesses")
@pytest.mark.parametrize("run", OF_THE_RULES)
def test_a_run_is_resumed_under_its_own_rules_by_a_config_that_names_none(run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    sections = sources.read(run / "config.toml")
    sections["policy"].pop("scale_actions", None)
    for steps in (128, 192):  # The second time, its files are in today's formats.
        resume(sections, folder, steps)
    check_went_on(run, folder, steps=192)


@pytest.mark.learning
@pytest.mark.usefixtures("_other_presets")
@pytest.mark.parametrize("run", [*OF_THE_RULES, *OF_THE_RELEASES])
def test_train_resumes_a_stored_run(run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    source = PRESETS.get(run.name, run / "config.toml")
    train(source, steps=192, out=folder, plugins=[STORED_RUNS], progress=False)
    check_went_on(run, folder, steps=192)
    assert "rebuilding" not in (folder / "logs/actor-0.log").read_text()


DQN = CASES / "release-4188ccb/dqn"


@pytest.mark.usefixtures("_other_presets")
def test_a_server_with_only_its_snapshots_keeps_their_tables_under_a_changed_preset(tmp_path):
    shutil.copytree(DQN / "snapshots", tmp_path / "snapshots")
    sections = read_for_server("cartpole-dqn", {"tables.windows.capacity": 99}, tmp_path, tmp_path)
    Server(make_tables(sections, parse_tables(sections)), "127.0.0.1:0", out=tmp_path).close()
    table = open_snapshot(tmp_path)["windows"]
    assert sum(len(each["reward"]) for each in table.episodes()) == 99


@pytest.mark.usefixtures("_other_presets")
@pytest.mark.parametrize(
    ("preset", "overrides", "fault"),
    [
        ("cartpole-dqn", {"policy.activation": "elu"}, "activation was relu and is now elu"),
        ("cartpole-dqn", {"env.id": "Acrobot-v1"}, "id was CartPole-v1 and is now Acrobot-v1"),
        ("pendulum", {}, "id was CartPole-v1 and is now Pendulum-v1"),
        ("pendulum", {"env.id": "CartPole-v1"}, "holds another run"),
    ],
)
def test_a_resumed_run_refuses_other_settings_and_another_preset(
    preset, overrides, fault, tmp_path
):
    folder = shutil.copytree(DQN, tmp_path / "run")
    with pytest.raises(ConfigError, match=fault):
        train(preset, overrides=overrides, out=folder)


def test_a_resumed_run_keeps_its_fingerprint_and_settings_but_not_its_goal(tmp_path):
    folder = shutil.copytree(DQN, tmp_path / "run")
    config = read_config("cartpole-dqn", {"run.until_return": 9, "run.actors": 3}, folder)
    (folder / "config.toml").write_text(replace(config, saved_fingerprint="abc").to_toml())
    again = read_config("cartpole-dqn", {}, folder)
    assert (again.fingerprint, again.run.actors, again.run.until_return) == ("abc", 3, None)
    assert read_config(folder / "config.toml", {}, tmp_path / "new").fingerprint != "abc"


def test_a_key_that_a_users_config_leaves_out_keeps_the_runs_value_unless_it_is_free():
    given = {
        "env": {"id": "CartPole-v1"},
        "tables": {"windows": {"kind": "window"}},
        "learners": {"main": {"algorithm": "dqn"}},
    }
    config = read_config(given, {}, DQN)
    assert (config.policy.hidden, config.tables["windows"].window) == ((4,), 3)
    assert config.learners["main"].device == "auto"


def test_a_new_run_from_an_old_config_gets_todays_rules_unless_it_names_the_old_ones():
    config = Config.parse(sources.read(CASES / "rules-format-1/thermostat/config.toml"))
    assert (config.policy.scale_actions, config.env.whole_games) == (True, True)
    config = Config.parse(sources.read({"env": {"id": "x"}, "policy": {"compat_version": 1}}))
    assert (config.policy.scale_actions, config.env.whole_games) == (False, False)


ATARI = [[32, 8, 4, 0], [64, 4, 2, 0], [64, 3, 1, 0]]


@pytest.mark.parametrize(
    ("rules", "box", "expected"),
    [
        (1, Box(0, 1, (210, 200, 3), np.uint8), ("hwc", 1 / 255, ATARI)),
        (2, Box(0, 1, (210, 200, 3), np.uint8), ("hwc", 1, [*ATARI, [64, 3, 2, 1]])),
        (1, Box(-np.inf, np.inf, (2, 40, 40)), ("flat", None, None)),
        (2, Box(-np.inf, np.inf, (2, 40, 40)), ("chw", "standardize", ATARI)),
        (2, Box(0, np.tile(np.float32([2, 4]), (40, 40, 1))), ("hwc", [0.5, 0.25], ATARI)),
    ],
)
def test_images_too_large_for_a_fixture_are_read_as_their_version_read_them(rules, box, expected):
    section = {"kind": "q-network", "compat_version": rules, "encoder": "auto"}
    section |= {"cnn_features": 8, "set_features": 8, "normalize_obs": True}
    _, section = migrate_policy({}, section, json.loads(Spaces(box, box).to_json()), version=3)
    assert tuple(section[key].get("obs") for key in IMAGE_KEYS) == expected
