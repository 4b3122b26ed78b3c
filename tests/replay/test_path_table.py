import threading

import numpy as np
import pytest
import torch

from millpond import ChunkError, ConfigError, Field, MillpondError, PathTable
from support import DEVICES, chunk, lane, store_of


class ListModel:
    """A path table made of lists."""

    def __init__(self, whole_episodes):
        self.whole_episodes, self.open, self.ready = whole_episodes, {}, []

    def write(self, writer, columns):
        length, lanes = columns["id"].shape
        for b in range(lanes):
            path = self.open.setdefault((writer, b), [])
            for t in range(length):
                step = {name: column[t, b] for name, column in columns.items()}
                if not step["skip"]:
                    path.append(step)
                    if step["terminated"] or step["truncated"]:
                        self.close(path)
            if not self.whole_episodes:
                self.close(path)

    def end(self, writer):
        for key in sorted(key for key in self.open if key[0] == writer):
            self.close(self.open.pop(key))

    def close(self, path):
        advantage = 0.0
        for step in reversed(path):
            bootstrap = 0 if step["terminated"] else step["next_value"]
            delta = step["reward"] + 0.9 ** step["ticks"] * bootstrap - step["value"]
            step["advantage"] = advantage = delta + 0.72 ** step["ticks"] * advantage
        self.ready += path
        path.clear()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("whole_episodes", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_matches_a_list_model_under_random_writers_and_batches(seed, whole_episodes, device):
    rng = np.random.default_rng(seed)
    table = PathTable("t", 5000, gamma=0.9, lam=0.8, whole_episodes=whole_episodes, device=device)
    model, written, checked = ListModel(whole_episodes), 0, 0
    for _ in range(300):
        writer = int(rng.integers(3))
        shape = int(rng.integers(1, 7)), writer + 1
        obs = rng.integers(0, 1000, (shape[0] + 1, shape[1], 2))
        columns = chunk(*shape, start=written, ticks=rng.integers(1, 4, shape), obs=obs[:-1])
        columns["next_obs"] = obs[1:] + (rng.random((*shape, 1)) < 0.2)
        columns |= {name: rng.normal(size=shape) for name in ("reward", "value", "next_value")}
        columns |= {name: rng.random(shape) < 0.1 for name in ("terminated", "truncated", "skip")}
        written += columns["id"].size
        table.write(columns, writer=writer)
        model.write(writer, columns)
        if rng.random() < 0.05:
            table.end_writer(writer)
            model.end(writer)
        if (size := int(rng.integers(1, 30))) <= len(model.ready):
            batch = table.sample(size, device="cpu")
            expected, model.ready = model.ready[:size], model.ready[size:]
            for name in ("id", "obs", "next_obs"):
                np.testing.assert_array_equal(batch[name], [step[name] for step in expected])
            advantages = [step["advantage"] for step in expected]
            np.testing.assert_allclose(batch.info.advantage, advantages, atol=1e-4)
            checked += size
        assert len(table) == len(model.ready) + sum(map(len, model.open.values()))
    assert checked > 1000


def test_storage_is_used_again_and_does_not_grow():
    table, obs = PathTable("t", capacity=64), np.zeros((8, 4, 3))
    for _ in range(200):
        table.write(chunk(8, 4, obs=obs, next_obs=obs + 1), state=np.zeros((4, 2)))
        table.sample(32)
    assert store_of(table).peak_rows <= 64


def test_sequences_are_time_major_padded_and_carry_state():
    table = PathTable("t", device="cpu")
    skip = np.array([[1, 0], [0, 0], [0, 0]])
    terminated = np.array([[0, 1], [0, 0], [0, 0]])
    table.write(chunk(3, 2, 1, skip=skip, terminated=terminated), state={"h": np.array([10, 20])})
    table.write(chunk(2, 2, 7), state={"h": np.array([30, 40])})
    batch = table.sample(9, length=3)
    assert batch["id"].T.tolist() == [[3, 5, 0], [2, 4, 6], [7, 9, 0]]
    assert batch.info.mask.T.tolist() == [[1, 1, 0], [1, 1, 1], [1, 1, 0]]
    assert batch.info.first.T.tolist() == [[1, 0, 0], [1, 1, 0], [0, 0, 0]]
    assert batch.info.state["h"].tolist() == [10, 20, 30]
    assert batch.info.advantage[2, 0] == 0
    with pytest.raises(TimeoutError, match="2 sequences"):
        table.sample(6, length=3)
    assert table.sample(length=3).info.state["h"].tolist() == [40]


def test_long_chunks_are_cut_into_sequences_unless_that_would_need_a_state():
    plain, recurrent = PathTable("t"), PathTable("t")
    plain.write(chunk(5, 2, 1))
    assert plain.sample(length=3)["id"].T.tolist() == [[1, 3, 5], [7, 9, 0], [2, 4, 6], [8, 10, 0]]
    recurrent.write(chunk(5), state=np.zeros((1, 2)))
    with pytest.raises(MillpondError, match="state only from the start of each chunk"):
        recurrent.sample(3, length=3)
    assert len(recurrent) == 5


def test_whole_episode_sequences_span_chunks_and_are_cut_where_a_state_is_known():
    table = PathTable("t", whole_episodes=True)
    for number in range(3):
        ends = lane(0, number == 2)
        table.write(chunk(2, start=1 + 2 * number, terminated=ends), state=np.array([number + 1]))
    batch = table.sample(length=5)
    assert batch["id"].T.tolist() == [[1, 2, 3, 4, 0], [5, 6, 0, 0, 0]]
    assert batch.info.state.tolist() == [1, 3]


def test_a_whole_episode_ages_from_its_last_step():
    table = PathTable("t", whole_episodes=True, max_lag=0)
    for version in (1, 2, 3):
        table.set_version(version)
        table.write(chunk(1, terminated=lane(version == 3)), version=version)
    assert table.sample(2).info.version.tolist() == [1, 2]
    table.set_version(4)
    assert len(table) == 0


def test_a_full_table_makes_a_writer_wait_for_another_thread():
    table = PathTable("t", capacity=4)
    table.write(chunk(4))
    with pytest.raises(TimeoutError, match="holds 4 of 4 steps"):
        table.write(chunk(1))
    waiting = threading.Thread(target=lambda: table.write(chunk(4, start=4), timeout=None))
    waiting.start()
    assert [table.sample(4, timeout=30)["id"][0] for _ in range(2)] == [0, 4]
    waiting.join()


def test_a_declared_spec_holds_from_the_first_chunk():
    spec = {name: Field(column.dtype) for name, column in chunk(1).items()}
    table = PathTable("t", spec=spec | {"obs": {"lidar": Field(torch.float32, [64])}})
    with pytest.raises(ChunkError) as refusal:
        table.write(chunk(1, obs={"lidar": np.zeros((1, 1, 64))}))
    assert str(refusal.value) == (
        'field "obs.lidar" of table "t" is float32[64], but this chunk has float64[64]; '
        "nothing was stored"
    )


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"capacity": 0}, "capacity = 0"),
        ({"gamma": 1.5}, "gamma = 1.5"),
        ({"lam": float("nan")}, "lam = nan"),
        ({"returns": "td"}, "monte_carlo"),
        ({"device": "cuda:99"}, "is not here"),
        ({"spec": {"reward": Field("float32")}}, 'lacks the field "terminated"'),
        ({"spec": {"reward": Field("float64")}}, '"reward" is float32'),
    ],
)
def test_bad_settings_are_refused(settings, reason):
    with pytest.raises(ConfigError, match=reason):
        PathTable("t", **settings)
