"""The ring against plain lists, and its draws against the stated probabilities."""

from collections import Counter

import numpy as np
import pytest
import torch

from millpond import ChunkError, WindowTable
from support import DEVICES, chunk, store_of
from window_model import fits


class Model:
    """Every episode as a list of steps. A step's id is its place in the order of arrival."""

    def __init__(self, capacity, window):
        self.capacity, self.window, self.count = capacity, window, 0
        self.closed, self.open = [], {}

    def numbered(self, columns):
        """Returns the chunk with the ids that its steps will have, if it is the next one taken."""
        taken_so_far = np.cumsum(~columns["skip"]).reshape(columns["skip"].shape)
        return columns | {"id": self.count + taken_so_far - 1}

    def write(self, writer, columns):
        for t, b in np.ndindex(columns["skip"].shape):
            if not columns["skip"][t, b]:
                self.count += 1
                step = {name: column[t, b].tolist() for name, column in columns.items()}
                self.open.setdefault((writer, b), []).append(step)
                if step["terminated"] or step["truncated"]:
                    self.closed.append(self.open.pop((writer, b)))

    def end_writer(self, writer):
        self.closed += [self.open.pop(lane) for lane in list(self.open) if lane[0] == writer]

    def windows(self):
        found = [e[i : i + self.window] for e in self.closed for i in range(len(e))]
        for e in self.open.values():
            found += [e[i : i + self.window] for i in range(len(e) - self.window + 1)]
        return {w[0]["id"]: w for w in found if w[0]["id"] >= self.count - self.capacity}


def random_chunk(rng, obs):
    """`obs` is each lane's next observation. Most next_obs are copies, but not all."""
    shape = rng.integers(1, 7), len(obs)
    ends = {name: rng.random(shape) < 0.08 for name in ("terminated", "truncated")}
    seen = np.concatenate([obs[None], rng.integers(1, 99, (*shape, 2))])
    obs[:] = seen[-1]
    following = np.where(rng.random((*shape, 1)) < 0.2, -seen[1:], seen[1:])
    columns = {"skip": rng.random(shape) < 0.15, **ends}
    return columns | {"obs": seen[:-1], "next_obs": following}


def check(batch, windows, window):
    """Gives the id that each window starts with."""
    rows = {name: column.tolist() for name, column in batch.items()}
    for n, mask in enumerate(batch.info.mask.tolist()):
        steps = windows[rows["id"][n][0]]
        assert mask == [True] * len(steps) + [False] * (window - len(steps))
        for name, column in rows.items():
            zero = [0, 0] if "obs" in name else 0
            assert column[n] == [s[name] for s in steps] + [zero] * (window - len(steps))
    return [ids[0] for ids in rows["id"]]


def random_run(seed, device, **settings):
    """Yields the table and the model's windows after each change."""
    rng = np.random.default_rng(seed)
    capacity, window = int(rng.integers(30, 90)), int(rng.integers(1, 7))
    table = WindowTable("w", capacity, window=window, seed=seed, device=device, **settings)
    model, writers = Model(capacity, window), {}
    for _ in range(80):
        writer = int(rng.integers(3))
        if rng.random() < 0.1:
            writers.pop(writer, None)
            for each in (model, table):
                each.end_writer(writer)
        else:
            obs = writers.setdefault(writer, np.ones((rng.integers(1, 6), 2), np.int64))
            try:
                columns = model.numbered(random_chunk(rng, obs))
                table.write(columns, writer=writer)
                model.write(writer, columns)
            except ChunkError:
                # The only writer that may be refused is one that crowds the table.
                assert (window - 1) * sum(map(len, writers.values())) >= capacity
                del writers[writer]
        if model.count:
            yield table, model.windows(), window


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(12))
def test_the_windows_are_always_the_models(seed, device):
    for table, windows, window in random_run(seed, device):
        assert sorted(check(table.top_priorities(1000), windows, window)) == sorted(windows)
        if windows:
            check(table.sample(8), windows, window)
    assert store_of(table).peak_next_rows < 3 * len(table)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("alpha", [0, 0.5, 1])
@pytest.mark.parametrize("seed", range(3))
def test_every_ready_window_is_drawn_as_often_as_stated(seed, alpha, device):
    *_, (table, windows, _) = random_run(seed, device, alpha=alpha, beta=0.7)
    listed = table.top_priorities(1000)
    priorities = np.random.default_rng(seed).uniform(0.5, 5, len(windows))
    table.update_priorities(listed.info.key, priorities)
    masses = priorities**alpha
    stated = dict(zip(listed["id"][:, 0].tolist(), masses / masses.sum(), strict=True))
    batch = table.sample(30_000, fields="id")
    ids = batch["id"][:, 0].tolist()
    assert stated.keys() == windows.keys()
    assert fits(Counter(ids), stated)
    probability = np.array([stated[id] for id in ids])
    weight = (len(windows) * probability) ** -0.7
    np.testing.assert_allclose(batch.info.probability.cpu(), probability, rtol=1e-5)
    np.testing.assert_allclose(batch.info.weight.cpu(), weight / weight.max(), rtol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_draws_fit_across_the_levels_of_a_deep_tree(device):
    table = WindowTable("w", 40_000, alpha=1, seed=0, device=device)
    table.write(chunk(400, 100))
    listed = table.top_priorities(40_000)
    band = listed["id"][:, 0] // 1000
    table.update_priorities(listed.info.key, band.double())
    drawn = table.sample(50_000, fields="id")["id"][:, 0] // 1000
    assert fits(Counter(drawn.tolist()), {b: b / 780 for b in range(1, 40)})


@pytest.mark.parametrize("device", DEVICES)
def test_events_are_the_best_quarter_of_uniform_candidates_with_ties_at_random(device):
    table = WindowTable("w", 100, scorer="events", shares={"event": 1}, seed=0, device=device)
    reward = np.zeros((100, 1))
    reward[:10] = 1
    table.write(chunk(100, reward=reward))
    ids = torch.cat([table.sample(1000)["id"][:, 0] for _ in range(20)]).tolist()
    # Of 4,000 candidates about 400 are events. Ties fill the other 600 places evenly.
    assert fits(Counter(ids), {id: 0.4 / 10 if id < 10 else 0.6 / 90 for id in range(100)})
