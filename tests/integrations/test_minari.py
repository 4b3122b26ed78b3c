"""Datasets that Minari has made, in and out of window tables."""

import warnings

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import millpond
from millpond import Client, ConfigError, Field, Server, WindowTable
from support import chunk, lane, run_command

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
    millpond.train("pendulum-sac", steps=1500, overrides=overrides, out=run, progress=False)
    tables = millpond.open_snapshot(run)
    assert len(tables["demos"]) == 200
    assert tables["demos"].top_priorities(200).info.priority.std() > 0
    assert "choose a table" in run_command("dataset", "export", run, "--to=run-v0")[1]
    assert run_command("dataset", "export", run, "--to=run-v0", "--table=windows")[0] == 0
    exported = minari.load_dataset("run-v0")
    assert exported.total_steps == len(tables["windows"])
    assert exported.action_space == gymnasium.make("Pendulum-v1").action_space
