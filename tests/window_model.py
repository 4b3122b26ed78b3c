"""A window table as plain lists, which the tests hold the real one to."""

import math

import numpy as np

STRIDES = [1, 3, "episode", "chunk"]
ALLOWED = [
    {"stride": stride, "episode_ends": ends, "history": history}
    for stride in STRIDES
    for ends in ("pad", "drop", "cross")
    for history in (0, 3)
    if stride != "episode" or (ends != "cross" and not history)
]
FIELDS = ("id", "obs", "next_obs", "latent", "terminated", "truncated")


class Model:
    """Each lane is a list of steps, up to a gap. A step's id is its place in order of arrival."""

    def __init__(self, capacity, window, stride=1, episode_ends="pad", history=0):
        self.capacity, self.window, self.history = capacity, window, history
        self.stride, self.episode_ends = stride, episode_ends
        self.count = self.oldest = 0
        self.closed, self.open = [], {}

    def numbered(self, columns):
        """Returns the chunk with the ids that its steps will have, if it is the next one taken."""
        taken_so_far = np.cumsum(~columns["skip"]).reshape(columns["skip"].shape)
        return columns | {"id": self.count + taken_so_far - 1}

    def write(self, writer, columns, state, version, priority):
        first_id = self.count
        for t, b in np.ndindex(columns["skip"].shape):
            if columns["skip"][t, b]:
                continue
            lane = self.open.setdefault((writer, b), [])
            step = {name: column[t, b].tolist() for name, column in columns.items()}
            step["time"] = 0 if not lane or _ends(lane[-1]) else lane[-1]["time"] + 1
            step["begins_a_chunk"] = not lane or lane[-1]["id"] < first_id
            has_state = step["begins_a_chunk"] and (t == 0 or step["time"] > 0)
            step["state"] = state[b].item() if has_state else 0
            step["version"] = -1 if version is None else version
            step["priority"] = None if priority is None else priority[t, b].item()
            lane.append(step)
            self.count += 1
        self.resize(self.capacity)

    def end_writer(self, writer):
        self.closed += [self.open.pop(lane) for lane in list(self.open) if lane[0] == writer]

    def resize(self, capacity):
        self.capacity = capacity
        self.oldest = max(self.oldest, self.count - capacity)

    def clear(self):
        self.oldest = self.count

    def windows(self):
        """Returns each window's history and steps by its first id, with None for padding."""
        found = {}
        for lanes, has_gone in ((self.closed, True), (self.open.values(), False)):
            for lane in lanes:
                for i, step in enumerate(lane):
                    if step["id"] < self.oldest or not self._starts(step):
                        continue
                    steps = lane[i : i + self.window]
                    if self.episode_ends != "cross":
                        steps = [s for n, s in enumerate(steps) if s["time"] == step["time"] + n]
                    is_over = has_gone or _ends(steps[-1])
                    if len(steps) == self.window or (self.episode_ends == "pad" and is_over):
                        earlier = lane[i - min(self.history, step["time"]) : i]
                        earlier = [each for each in earlier if each["id"] >= self.oldest]
                        before = [None] * (self.history - len(earlier)) + earlier
                        found[step["id"]] = before + steps + [None] * (self.window - len(steps))
        return found

    def episodes(self):
        found = []
        for lane in (*self.closed, *self.open.values()):
            held = [step for step in lane if step["id"] >= self.oldest]
            for n, step in enumerate(held):
                if n == 0 or step["time"] == 0:
                    found.append([])
                found[-1].append(step)
        return sorted(found, key=lambda episode: episode[0]["id"])

    def check(self, batch):
        """Holds a batch to the model, and gives the id that each window starts with."""
        windows = self.windows()
        rows = {name: batch[name].tolist() for name in FIELDS}
        starts = [ids[self.history] for ids in rows["id"]]
        info = batch.info
        for n, start in enumerate(starts):
            steps = windows[start]
            assert info.mask[n].tolist() == [s is not None for s in steps]
            assert info.first[n].tolist() == [s is not None and s["time"] == 0 for s in steps]
            assert info.version[n].tolist() == [s["version"] if s else -1 for s in steps]
            for name, column in rows.items():
                zero = np.zeros_like(column[n][0]).tolist()
                assert column[n] == [s[name] if s else zero for s in steps], name
            if self.stride == "chunk":
                assert info.state[n].item() == steps[self.history]["state"]
        assert self.stride == "chunk" or info.state is None
        return starts

    def _starts(self, step):
        if isinstance(self.stride, int):
            return step["time"] % self.stride == 0
        return step["time"] == 0 or (self.stride == "chunk" and step["begins_a_chunk"])


def _ends(step):
    return step["terminated"] or step["truncated"]


def random_chunk(rng, obs):
    """`obs` is each lane's next observation. Most next_obs are copies, but not all."""
    shape = rng.integers(1, 7), len(obs)
    ends = {name: rng.random(shape) < 0.08 for name in ("terminated", "truncated")}
    seen = np.concatenate([obs[None], rng.integers(1, 99, (*shape, 1)).repeat(obs.shape[1], 2)])
    obs[:] = seen[-1]
    following = np.where(rng.random((*shape, 1)) < 0.2, -seen[1:], seen[1:])
    columns = {"skip": rng.random(shape) < 0.15, "latent": rng.integers(1, 99, shape), **ends}
    return columns | {"obs": seen[:-1], "next_obs": following}


def fits(counts, probabilities):
    """Pearson's chi-square, below its 99.99th percentile (by Wilson and Hilferty's cube root)."""
    assert counts.keys() == probabilities.keys()
    total, freedom = counts.total(), len(probabilities) - 1
    statistic = sum((counts[k] - total * p) ** 2 / (total * p) for k, p in probabilities.items())
    return statistic < freedom * (1 - 2 / 9 / freedom + 3.72 * math.sqrt(2 / 9 / freedom)) ** 3
