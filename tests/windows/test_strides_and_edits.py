"""Every allowed kind of window against plain lists, under writes, edits and snapshots."""

from collections import Counter

import numpy as np
import pytest
import torch

from millpond import ChunkError, ConfigError, WindowTable
from millpond_core.wire import codec
from millpond_replay.tables import frames
from millpond_replay.tables.rows import stacking
from support import DEVICES, chunk, lane, store_of
from window_model import ALLOWED, FIELDS, Model, fits, random_chunk

OBS_WIDTH = 16  # At 128 bytes, it can be compressed.
KINDS = pytest.mark.parametrize("kind", ALLOWED, ids=lambda kind: "-".join(map(str, kind.values())))


class RandomRun:
    def __init__(self, seed, kind, **settings):
        self.rng = rng = np.random.default_rng(seed)
        capacity, window = int(rng.integers(60, 120)), int(rng.integers(1, 7))
        self.settings = {"window": window, "seed": seed, **kind, **settings}
        self.table = WindowTable("w", capacity, **self.settings)
        self.model = Model(capacity, window, **kind)
        self.writers = {}

    def next_chunk(self, writer):
        obs = np.ones((self.rng.integers(1, 5), OBS_WIDTH), np.int64)
        return random_chunk(self.rng, self.writers.setdefault(writer, obs))

    def write(self):
        rng, writer = self.rng, f"writer {self.rng.integers(3)}"
        columns = self.model.numbered(self.next_chunk(writer))
        extras = {
            "state": rng.integers(1, 99, columns["id"].shape[1]),
            "version": int(rng.integers(9)) if rng.random() < 0.8 else None,
            "priority": rng.integers(1, 9, columns["id"].shape) if rng.random() < 0.5 else None,
        }
        self.table.write(columns, writer=writer, **extras)
        self.model.write(writer, columns, **extras)

    def end_writer(self):
        writer = f"writer {self.rng.integers(3)}"
        self.writers.pop(writer, None)
        self.table.end_writer(writer)
        self.model.end_writer(writer)

    def overwrite(self):
        """Gives overlapping windows new values, of which some are of fields that share storage."""
        if not (windows := self.model.windows()):
            return
        batch, history = self.table.sample(4), self.model.history
        names = self.rng.choice(["latent", "obs", "next_obs"], 2)
        shapes = {str(name): batch[name][:, history:].shape for name in names}
        values = {name: self.rng.integers(100, 199, shape) for name, shape in shapes.items()}
        assert self.table.update_fields(batch.info.key, values) == 0
        for n, start in enumerate(batch["id"][:, history].tolist()):
            for t, step in enumerate(windows[start][history:]):
                if step:
                    step.update({name: each[n, t].tolist() for name, each in values.items()})

    def restore(self):
        """Goes on with a table of another capacity, which is filled from this one's frames."""
        old = store_of(self.table)
        if not old.contents:
            return
        capacity = int(self.rng.integers(65, 120))
        self.table = WindowTable("w", capacity, **self.settings)
        new = store_of(self.table)
        new.stacks = old.stacks
        new.adopt(old.spec, lambda _: 0.5)
        head, *frames = map(as_read_back, old.save(final=False))
        loader = new.restore(head, final=False)
        for frame in frames:
            loader.load(frame)
        loader.finish()
        self.model.resize(capacity)

    def clear(self):
        self.table.clear()
        self.model.clear()

    def check(self):
        model, windows = self.model, self.model.windows()
        assert len(self.table) == model.count - model.oldest
        if not model.count:
            return
        listed = self.table.top_priorities(1000)
        starts = model.check(listed)
        assert sorted(starts) == sorted(windows)
        for start, priority in zip(starts, listed.info.priority.tolist(), strict=True):
            assert windows[start][model.history]["priority"] in (None, priority)
        episodes = [{name: e[name].tolist() for name in FIELDS} for e in self.table.episodes()]
        assert episodes == [{n: [s[n] for s in e] for n in FIELDS} for e in model.episodes()]


class StackedRun(RandomRun):
    """Its observations are three frames along `axis`. After the first chunk, some jump."""

    axis = 0

    def next_chunk(self, writer):
        rng = self.rng
        stacks = self.writers.setdefault(writer, rng.integers(1, 99, (rng.integers(1, 5), 3, 2)))
        columns = random_chunk(rng, np.ones((len(stacks), 1), np.int64))
        jumps = 0.1 if self.model.count else 0
        seen, following = [], []
        for ended in columns["terminated"] | columns["truncated"]:
            seen.append(stacks.copy())
            stacks[:] = np.hstack([stacks[:, 1:], rng.integers(1, 99, (len(stacks), 1, 2))])
            following.append(stacks + (rng.random(stacks.shape) < jumps / 6))
            # An episode's end may be only a lost life, after which the frames go on.
            stacks[ended & (rng.random(len(stacks)) < 0.5)] = rng.integers(1, 99, 2)
            stacks += rng.random(stacks.shape) < jumps / 6
        both = {"obs": np.stack(seen), "next_obs": np.stack(following)}
        columns |= {name: np.moveaxis(each, 2, 2 + self.axis) for name, each in both.items()}
        if self.table.device.type == "cuda" and rng.random() < 0.5:
            columns |= {name: torch.tensor(columns[name], device="cuda") for name in both}
        return columns


def as_read_back(frame):
    envelope, payload = codec.encode_arrays(frame.arrays)
    return frame._replace(arrays=codec.decode_arrays(envelope, np.array(bytearray(payload.copy()))))


def follows_the_model(run):
    changes = [run.write, run.end_writer, run.overwrite, run.restore, run.clear]
    for _ in range(60):
        changes[run.rng.choice(5, p=[0.7, 0.08, 0.13, 0.07, 0.02])]()
        run.check()


@pytest.mark.parametrize("device", DEVICES)
@KINDS
def test_exactly_the_stated_windows_and_episodes_exist(kind, device):
    follows_the_model(RandomRun(ALLOWED.index(kind), kind, device=device))


@KINDS
def test_the_same_holds_of_compressed_fields(kind):
    follows_the_model(RandomRun(100 + ALLOWED.index(kind), kind, device="cpu", compress=["obs"]))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("axis", [0, 1], ids=["frames first", "frames last"])
@pytest.mark.parametrize("kind", ALLOWED[::5], ids=lambda kind: "-".join(map(str, kind.values())))
def test_the_same_holds_of_stacks_of_frames(kind, axis, device, monkeypatch):
    monkeypatch.setattr(stacking, "_SMALLEST_FRAME_BYTES", 16)
    monkeypatch.setattr(frames, "FRAME_BYTES", 1500)  # A snapshot's frames part many neighbours.
    run = StackedRun(200 + 2 * ALLOWED.index(kind) + axis, kind, device=device)
    run.axis = axis
    follows_the_model(run)
    assert store_of(run.table).stacks["obs",][:2] == (axis, 3)


@KINDS
def test_each_window_is_drawn_in_proportion_to_its_priority(kind):
    run = RandomRun(200 + ALLOWED.index(kind), kind, device="cpu", alpha=1)
    while run.model.count < 300 or len(run.model.windows()) < 3:
        run.write()
    listed = run.table.top_priorities(1000)
    shares = (listed.info.priority / listed.info.priority.sum()).tolist()
    stated = dict(zip(run.model.check(listed), shares, strict=True))
    drawn = run.table.sample(20_000, fields="id")["id"][:, kind["history"]]
    assert fits(Counter(drawn.tolist()), stated)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"stride": "episode", "episode_ends": "cross"}, "a window is one episode"),
        ({"stride": "episode", "history": 1}, "would always be zeros"),
        ({"stride": 0}, 'a whole number from 1 up, "episode" or "chunk"'),
        ({"stride": "step"}, 'a whole number from 1 up, "episode" or "chunk"'),
        ({"history": 10}, "above capacity"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused(keys, reason):
    with pytest.raises(ConfigError, match=reason):
        WindowTable("w", 10, **keys)


def test_an_episode_that_is_longer_than_its_window_is_warned_of(caplog):
    table = WindowTable("w", 100, window=3, stride="episode")
    table.write(chunk(3, terminated=lane(0, 0, 1)))
    assert not caplog.text
    table.write(chunk(4))
    assert "raise window to the longest episode" in caplog.text


@pytest.mark.parametrize("device", DEVICES)
def test_an_archived_window_has_its_history_its_versions_and_its_state(device):
    table = WindowTable(
        "w", 12, window=2, history=1, stride="chunk", scorer="events", keep_prob=1, device=device
    )
    table.write(chunk(2, reward=lane(0, 0)), state=np.array([5]), version=1)
    table.write(
        chunk(2, start=2, reward=lane(0, -1), terminated=lane(0, 1)), state=np.array([7]), version=2
    )
    for _ in range(6):
        table.write(chunk(2, start=10, reward=lane(0, 0)), state=np.array([0]))
    batch = table.sample(1, shares={"rare": 1})
    assert (batch["id"].tolist(), batch.info.version.tolist()) == ([[1, 2, 3]], [[1, 2, 2]])
    assert batch.info.state.tolist() == [7]


@pytest.mark.parametrize("priority", [[[1.0]], lane(1, -1), lane(1, np.nan), lane("a", "b")])
def test_a_wrong_first_priority_refuses_the_chunk(priority):
    table = WindowTable("w", 10)
    with pytest.raises(ChunkError, match="priority"):
        table.write(chunk(2), priority=priority)
    assert len(table) == 0
