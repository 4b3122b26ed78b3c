"""Datasets that Minari has made, in and out of window tables."""

import re
import warnings
from contextlib import nullcontext
from pathlib import Path

import gymnasium
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import millpond
from millpond import Client, ConfigError, Field, Server, WindowTable
from millpond.config.config import Config
from millpond.config.sources import read
from millpond_core.migrations import migrate_config
from millpond_core.policies.spaces.supported import Spaces
from millpond_learner.batches.mixing import MixedDatasets, check_datasets
from support import chunk, holds, lane, run_command

WORLDS = Path(__file__).with_name("odd_worlds.py")
NESTED = spaces.Dict(
    camera=spaces.Box(0, 255, (32, 32, 3), np.uint8),
    arm=spaces.Tuple([spaces.Discrete(5, start=2), spaces.Box(-1, 1, (3,), np.float64)]),
)
ACTIONS = spaces.MultiDiscrete([3, 4])
LENGTHS = (4, 1, 7)


@pytest.fixture(autouse=True)
def _own_datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def made(name, buffers, **options):
    with warnings.catch_warnings(action="ignore"):  # Minari asks for authors and links.
        return minari.create_dataset_from_buffers(name, buffers, **options)


def nested_dataset():
    rng = np.random.default_rng(0)
    buffers = []
    for number, length in enumerate(LENGTHS):
        is_last = np.arange(length) == length - 1
        arm = rng.integers(2, 7, length + 1), rng.uniform(-1, 1, (length + 1, 3))
        camera = rng.integers(256, size=(length + 1, 32, 32, 3), dtype=np.uint8)
        buffer = EpisodeBuffer(
            observations={"camera": camera, "arm": arm},
            actions=rng.integers(3, size=(length, 2)),
            rewards=rng.normal(size=length),
            terminations=is_last & (number != 1),
            truncations=is_last & (number == 1),
            infos={"force": rng.normal(size=(length + 1, 2))},
        )
        buffers.append(buffer)
    options = {"observation_space": NESTED, "action_space": ACTIONS, "jpeg_encoding": False}
    return made("robot/nested-v0", buffers, **options)


def pendulum_dataset():
    env = gymnasium.make("Pendulum-v1")
    observations = [env.reset(seed=0)[0]]
    actions = np.linspace(-2, 2, 200, dtype=np.float32)[:, None]
    outcomes = list(zip(*map(env.step, actions), strict=True))
    columns = [np.array(each) for each in outcomes[1:4]]
    buffer = EpisodeBuffer(
        None, None, None, np.array([*observations, *outcomes[0]]), actions, *columns
    )
    return made("pendulum-v0", [buffer], env=env)


def as_bits(value):
    if isinstance(value, dict):
        return {key: as_bits(each) for key, each in value.items()}
    if isinstance(value, tuple):
        return tuple(map(as_bits, value))
    return None if value is None else (value.dtype, value.shape, value.tobytes())


def contents(dataset):
    names = ("observations", "actions", "rewards", "terminations", "truncations", "infos")
    episodes = [[as_bits(getattr(each, name)) for name in names] for each in dataset]
    return episodes, dataset.observation_space, dataset.action_space, dataset.env_spec


@pytest.mark.parametrize("make", [nested_dataset, pendulum_dataset])
def test_a_dataset_comes_back_bit_for_bit_from_a_server_and_from_its_folder(make, tmp_path):
    dataset = make()
    table = WindowTable("demos", 1000, window=3, load=dataset.id, device="cpu")
    with Server([table], "127.0.0.1:0", out=tmp_path / "run") as server:
        code, output = run_command("dataset", "export", "--server", server.address, "--to=again-v0")
        assert (code, f"Wrote {dataset.total_steps} steps" in output) == (0, True), output
    code, output = run_command("dataset", "export", tmp_path / "run", "--to", tmp_path / "folder")
    assert code == 0, output
    assert contents(minari.load_dataset("again-v0")) == contents(dataset)
    assert contents(minari.MinariDataset(tmp_path / "folder/data")) == contents(dataset)
    assert len(WindowTable("again", 1000, load=tmp_path / "folder")) == dataset.total_steps


def test_a_table_loads_at_its_first_start_only(tmp_path):
    dataset = nested_dataset()
    table = WindowTable("demos", 100, load=dataset.id)
    with Server([table], "127.0.0.1:0", out=tmp_path / "run") as s, Client(s.address) as client:
        assert [len(each["reward"]) for each in client.episodes("demos")] == list(LENGTHS)
        client.clear("demos")
    for was_used in (True, False):
        table = WindowTable("demos", 100, load=dataset.id)
        assert not was_used or len(table) == sum(LENGTHS)
        Server([table], "127.0.0.1:0", out=tmp_path / "run").close()
        assert len(table) == 0


def test_a_loop_goes_on_from_a_dataset_without_waiting_for_its_draws():
    flags = {"terminated": Field("bool"), "truncated": Field("bool")}
    spec = {"reward": Field("float32"), **flags}
    table = WindowTable("w", 1000, load=pendulum_dataset().id, samples_per_insert=2, spec=spec)
    table.add({"reward": 1, "terminated": False, "truncated": False})
    assert (len(table), list(table.sample(2))) == (201, list(spec))


def test_a_dataset_that_cannot_be_loaded_whole_is_refused():
    with pytest.raises(ConfigError, match="has 200 steps, but the capacity is 100"):
        len(WindowTable("w", 100, load=pendulum_dataset().id))
    with pytest.raises(ConfigError, match="tables.w.load.*neither a folder nor the id"):
        Server([WindowTable("w", load="nothing-v0")], "127.0.0.1:0")


def test_an_open_episode_is_exported_as_truncated_and_a_broken_one_is_refused(serve, tmp_path):
    client = serve(WindowTable("w", 100))
    command = "dataset", "export", "--server", client.server.address, "--to"
    steps = chunk(2, obs=lane(1.0, 2), next_obs=lane(2.0, 3), action=lane(0, 1))
    with client.writer("w") as writer:
        writer.write(steps)
        writer.flush()
        code, output = run_command(*command, "open-v0")
        assert (code, "no place for id, value, next_value" in output) == (0, True), output
        (episode,) = minari.load_dataset("open-v0")
        assert (episode.observations.tolist(), episode.truncations.tolist()) == ([1, 2, 3], [0, 1])
        assert "exists already" in run_command(*command, "open-v0")[1]
        writer.write(steps)
    code, output = run_command(*command, tmp_path / "broken")
    assert (code, "is not the obs of the step after it" in output) == (1, True), output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["minari"]


def test_sac_trains_on_a_mix_and_its_run_is_exported_with_its_spaces(tmp_path):
    overrides = {
        "tables.demos.kind": "window",
        "tables.demos.window": 3,
        "tables.demos.load": pendulum_dataset().id,
        "learners.main.mix": {"demos": 0.25},
    }
    run = tmp_path / "run"
    millpond.train("pendulum-sac", steps=1500, overrides=overrides, out=run, in_process=True)
    tables = millpond.open_snapshot(run)
    assert len(tables["demos"]) == 200
    assert tables["demos"].top_priorities(200).info.priority.std() > 0
    assert "choose a table" in run_command("dataset", "export", run, "--to=run-v0")[1]
    assert run_command("dataset", "export", run, "--to=run-v0", "--table=windows")[0] == 0
    exported = minari.load_dataset("run-v0")
    assert exported.total_steps == len(tables["windows"])
    assert exported.action_space == gymnasium.make("Pendulum-v1").action_space


def exported(*arguments):
    code, output = run_command("dataset", "export", *arguments, "--to=out-v0")
    assert code == 0, output
    return minari.load_dataset("out-v0")


def sums_of(actions):
    """The sum of the numbers in each step's action, of which a OneOf has two."""
    if isinstance(actions, dict) and "index" in actions:
        index = actions["index"]
        return index + np.where(index, actions["1"][:, 0], actions["0"])
    if isinstance(actions, dict | tuple):
        return sum(map(sums_of, actions.values() if isinstance(actions, dict) else actions))
    return actions.reshape(len(actions), -1).sum(axis=1)


@pytest.mark.parametrize("actions", ["box", "nested", "one of", "branching"])
def test_a_runs_export_has_the_actions_that_its_environment_got(actions, tmp_path):
    config = {
        "env": {"id": "Echo", "lanes": 4, "kwargs": {"actions": actions}},
        "policy": {"normalize_reward": True},
        "tables": {"paths": {"kind": "path"}, "kept": {"kind": "window", "capacity": 1000}},
        "learners": {"main": {"batch_size": 128, "minibatch_size": 64}},
    }
    millpond.train(config, steps=128, out=tmp_path / "run", plugins=[WORLDS], in_process=True)
    dataset = exported(tmp_path / "run")
    assert dataset.total_steps >= 128
    for episode in dataset:
        np.testing.assert_allclose(sums_of(episode.actions), episode.rewards, atol=1e-6)
    assert dataset.observation_space == spaces.Dict({"arm%2Fangle": spaces.Discrete(4)})
    first = next(WindowTable("again", 1000, load="out-v0").episodes())
    assert first["obs"]["arm/angle"].tolist() == [0, 1, 2]
    assert not holds(tmp_path / "minari", str(tmp_path).encode())


def test_any_key_and_any_dtype_is_read_back_by_minari_and_by_a_table(serve):
    keys = ["a/b", "a%2Fb", "/", ".", "", "..", "x.y", "größe", "_index_0"]
    seen = {key: lane(n, n + 1, n + 2) for n, key in enumerate(keys)}
    seen |= {"half": torch.tensor([[1.5], [2], [3]]).bfloat16(), "flag": lane(True, False, True)}
    seen |= {"large": lane(1, 2, 2**63).astype(np.uint64), "empty": np.zeros((3, 1, 0))}
    steps = {"action": {"left/arm": lane(4, 5)}}
    for name, values in [("obs", seen), ("info", {"log/cost": lane(7.0, 8, 9)})]:
        steps[name] = {key: each[:-1] for key, each in values.items()}
        steps[f"next_{name}"] = {key: each[1:] for key, each in values.items()}
    client = serve(WindowTable("w", 100))
    with client.writer("w") as writer:
        writer.write(chunk(2, **steps))
    (episode,) = exported("--server", client.server.address)
    assert len(episode.observations) == len(seen)
    (loaded,) = WindowTable("again", 100, load="out-v0").episodes()
    for name, values in steps.items():
        found = {key: each.tolist() for key, each in loaded[name].items()}
        assert found == {key: each[:, 0].tolist() for key, each in values.items()}


def test_a_run_of_shards_is_exported_whole(tmp_path):
    dataset = nested_dataset()
    for shard in ("0/2", "1/2"):
        table = WindowTable("demos", 100, load=dataset.id, device="cpu")
        Server([table], "127.0.0.1:0", out=tmp_path / "run", shard=shard).close()
    assert sorted(map(len, exported(tmp_path / "run"))) == sorted(LENGTHS)


@pytest.mark.parametrize("env", ["FromAFunction-v0", "WithAPath-v0"])
def test_an_env_spec_that_cannot_be_shared_is_left_out(env, serve, tmp_path):
    address = serve(WindowTable("w", 1000, load=pendulum_dataset().id)).server.address
    dataset = exported("--server", address, "--env", env, "--plugin", WORLDS)
    assert (dataset.env_spec, dataset.action_space) == (None, spaces.Box(-2, 2, (1,)))
    assert not holds(tmp_path / "minari/out-v0", b"/home/me")


def recorded(observation_space, action_space, *episodes):
    """A dataset of episodes that are given as lists, each with a terminated last step."""
    buffers = []
    for keys in episodes:
        ends = [0] * (len(keys["rewards"]) - 1)
        buffers.append(EpisodeBuffer(**keys, terminations=[*ends, 1], truncations=[*ends, 0]))
    options = {"observation_space": observation_space, "action_space": action_space}
    return made("recorded-v0", buffers, **options).id


def test_a_dataset_loads_however_its_numbers_were_typed():
    space = spaces.Dict(x=spaces.Box(0, 9, (1,)), order=spaces.Text(9))
    whole = {"observations": {"x": lane(0, 1), "order": ["go"] * 2}, "actions": [1]}
    parts = {"observations": {"x": [0.5, 1.5], "order": ["stop"] * 2}, "actions": lane(0.0)}
    whole |= {"rewards": [0], "infos": {"cost": [0, 0]}}
    parts |= {"rewards": lane(0.1), "infos": {"cost": [0, 0.5]}}
    table = WindowTable("w", 100, load=recorded(space, spaces.Discrete(2), whole, parts))
    spec = table.describe()["spec"]
    assert (spec["obs"], spec["action"]) == ({"x": Field("float32", (1,))}, Field("int64"))
    found = [
        [
            each.item()
            for each in (e["obs"]["x"], e["action"], e["raw_reward"], e["next_info"]["cost"])
        ]
        for e in table.episodes()
    ]
    assert found == [[0, 1, 0, 0], [0.5, 0, 0.1, 0.5]]


@pytest.mark.parametrize(
    ("space", "observations", "fault"),
    [
        (spaces.Text(9), ["a", "b"], "obs has no numbers"),
        (spaces.Discrete(3), [0, 1.5], "should be int64, which cannot hold its value 1.5"),
        (spaces.Dict({"a/b": spaces.Discrete(3)}), {"a/b": [0, 1]}, "Minari cannot read"),
    ],
)
def test_a_dataset_that_would_be_misread_is_refused(space, observations, fault):
    episode = {"observations": observations, "actions": [0], "rewards": [0]}
    with pytest.raises(ConfigError, match=fault):
        len(WindowTable("w", 100, load=recorded(space, spaces.Discrete(2), episode)))


def mixing(env="Prize", wrappers=(), **learner):
    windows = {"kind": "window", "min_size": 64, "samples_per_insert": 16, "tolerance": 1024}
    learner |= {"algorithm": "dqn", "batch_size": 32, "learning_rate": 0.01, "mix": {"demos": 0.5}}
    return {
        "env": {"id": env, "lanes": 8, "drop_obs": ["order"], "wrappers": list(wrappers)},
        "actor": {"chunk_length": 8},
        "tables": {"windows": windows, "demos": {"kind": "window", "load": "recorded-v0"}},
        "learners": {"main": learner},
    }


UNIT = spaces.Box(-1, 1, (1,))
ANY_INTEGER = spaces.Box(np.iinfo(np.int64).min, np.iinfo(np.int64).max, (), np.int64)


@pytest.mark.parametrize(
    ("in_the_run", "in_the_dataset", "value", "fault"),
    [
        (UNIT, UNIT, [1.5], None),
        (UNIT, spaces.Box(-np.inf, np.inf, (1,)), [0.5], None),
        (UNIT, spaces.Box(-np.inf, np.inf, (1,)), [1.5], "has the value 1.5"),
        (UNIT, spaces.Box(-2, 2, (1,)), [0.5], "has values from -2.0 to 2.0"),
        (UNIT, spaces.Box(-1, 1, (2,)), [0, 0], "has float32[2]"),
        (UNIT, spaces.Dict(x=UNIT), {"x": np.zeros((1, 1))}, "has only action.x"),
        (spaces.Discrete(2), spaces.Discrete(3), 1, "has values from 0 to 2"),
        (spaces.Discrete(2), spaces.Discrete(2, start=1), 1, "has values from 1 to 2"),
        (spaces.Discrete(2), spaces.Box(0, 1, ()), 1, "has float32:"),
        (spaces.Discrete(2), ANY_INTEGER, 1, None),
        (spaces.Discrete(2), ANY_INTEGER, 2, "has the value 2"),
    ],
)
def test_a_mixed_dataset_is_checked_against_the_runs_spaces(
    in_the_run, in_the_dataset, value, fault, serve, tmp_path
):
    actions = value if isinstance(value, dict) else np.array([value])
    episode = {"observations": [0, 1], "actions": actions, "rewards": [0]}
    name = recorded(spaces.Discrete(2), in_the_dataset, episode)
    client = serve(WindowTable("demos", 100, load=name))
    job = Config.parse(read(mixing())).job("main", tmp_path)
    with pytest.raises(ConfigError, match=r"the run's obs is Discrete\(5\)"):
        check_datasets(client, job, Spaces(spaces.Discrete(5), in_the_run))
    with pytest.raises(ConfigError, match=re.escape(fault)) if fault else nullcontext():
        check_datasets(client, job, Spaces(spaces.Discrete(2), in_the_run))


def test_only_the_datasets_windows_are_clipped_and_whole_scores_join_fractions(serve, tmp_path):
    episode = {"observations": [0, 1], "actions": lane(1.5), "rewards": [7]}
    demos = WindowTable("demos", 100, load=recorded(spaces.Discrete(2), UNIT, episode))
    client = serve(demos, WindowTable("windows", 100))
    with client.writer("windows") as writer:
        own = {"action": np.float32([-3]), "reward": 0.5, "raw_reward": 0.5}
        writer.add(own | {"terminated": True, "truncated": False})
    config = Config.parse(read(mixing(wrappers=[{"name": "ClipReward", "max_reward": 2}])))
    policy = torch.nn.Linear(1, 1)
    policy.action_space = UNIT
    datasets = MixedDatasets(client, config.job("main", tmp_path), policy)
    with client.sample({"windows": 0.5, "demos": 0.5}, 2) as batches:
        batch = datasets.as_in_the_run(next(batches), check=True)
    found = [batch[name].flatten().tolist() for name in ("action", "reward", "raw_reward")]
    assert found == [[-3, 1], [0.5, 2], [0.5, 7]]


def values_after(config, reward, folder):
    """Trains with demonstrations from room 1, which actors never see. Gives each room's value."""
    space = spaces.Dict(room=spaces.Discrete(2), order=spaces.Text(9))
    shared = {"observations": {"room": [1, 1], "order": ["take it"] * 2}, "rewards": [reward]}
    recorded(space, spaces.Discrete(2), shared | {"actions": [0]}, shared | {"actions": [1]})
    millpond.train(config, steps=1500, out=folder, plugins=[WORLDS], in_process=True)
    return millpond.load_policy(folder).q_values({"room": torch.arange(2)}).mean(1).tolist()


def test_a_mixed_datasets_rewards_are_clipped_as_the_runs_are(tmp_path):
    clips = [{"name": "ClipReward", "max_reward": 2}, {"name": "ClipReward", "min_reward": -1}]
    values = values_after(mixing(wrappers=clips), -30, tmp_path / "run")
    assert values == pytest.approx([2, -1], abs=0.3)


@pytest.mark.parametrize(
    ("config", "fault"),
    [
        (mixing(wrappers=["Halved"]), 'the wrapper "Halved" would change'),
        (mixing("HalvedPrize"), "a reward of 25 where its game gives 50"),
    ],
)
def test_a_change_of_rewards_that_a_dataset_cannot_be_given_is_refused(config, fault, tmp_path):
    with pytest.raises(ConfigError, match=f"{fault}.*mix_rewards"):
        values_after(config, 50, tmp_path / "run")


def test_a_dataset_of_the_rewards_that_are_trained_on_is_left_as_it_is(tmp_path):
    wrappers = ["Halved", {"name": "ClipReward", "max_reward": 1}]
    values = values_after(mixing(wrappers=wrappers, mix_rewards="training"), 3, tmp_path / "run")
    assert values == pytest.approx([1, 3], abs=0.3)


def test_a_run_of_a_release_goes_on_with_its_datasets_rewards_as_they_were():
    saved = migrate_config(mixing() | {"format": 2}, is_of_a_run=True)
    assert saved["learners"]["main"]["mix_rewards"] == "training"


@pytest.mark.parametrize(
    ("shape", "fault"),
    [
        ((4, 2, 3), r"episode 0, the dataset's obs has the shape \[2, 3\], but its space has"),
        ((4, 5), r"the shape \[5\]"),
        ((3, 3, 2), "episode 0, obs has 3 values for 3 steps: record one more"),
    ],
)
def test_observations_that_contradict_their_space_or_their_steps_are_refused(shape, fault):
    ends = np.arange(3) == 2
    steps = {"actions": np.zeros(3, int), "rewards": np.ones(3), "terminations": ends}
    buffer = EpisodeBuffer(observations=np.zeros(shape, np.float32), truncations=ends, **steps)
    own = {"observation_space": spaces.Box(-1, 1, (3, 2)), "action_space": spaces.Discrete(2)}
    made("odd-v0", [buffer], **own)
    with pytest.raises(ConfigError, match=fault):
        WindowTable("t", 10, load="odd-v0").describe()
