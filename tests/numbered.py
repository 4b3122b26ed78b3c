"""Steps that carry their own numbers, so that each can be accounted for."""

import numpy as np

from support import table_status

EPISODE = 37
LANE = 10**7


class Numbered:
    """Step t of lane b has the id (first_lane + b) * LANE + t. Its episode ends every 37 steps."""

    def __init__(self, lanes, first_lane=0, width=2):
        self.lanes, self.first_lane, self.width, self.length = lanes, first_lane, width, 0

    def chunk(self, length):
        ids = self.ids(self.length, self.length + length)
        self.length += length
        ended, zeros = ends(ids), np.zeros(ids.shape, np.float32)
        return {
            "id": ids,
            "obs": np.repeat(ids[..., None], self.width, -1),
            "next_obs": np.repeat(following(ids)[..., None], self.width, -1),
            "reward": zeros + 1,
            "value": zeros,
            "next_value": zeros,
            "terminated": ended,
            "truncated": zeros > 0,
        }

    def ids(self, start=0, end=None):
        lanes = np.arange(self.first_lane, self.first_lane + self.lanes) * LANE
        return np.arange(start, self.length if end is None else end)[:, None] + lanes


def ends(ids):
    return (ids % LANE + ids // LANE) % EPISODE == EPISODE - 1


def following(ids):
    return np.where(ends(ids), -ids, ids + 1)


def every_id(*sources):
    return np.sort(np.concatenate([each.ids().ravel() for each in sources]))


def stored_windows(client, table="windows"):
    """Every ready window, by the id of its first step, each checked to be what was written."""
    batch = client.top_priorities(table, max(table_status(client, table)["ready_steps"], 1))
    ids, mask = batch["id"].numpy(), batch.info.mask.numpy()
    assert (ids == (ids[:, :1] + np.arange(ids.shape[1])) * mask).all()
    assert not (ends(ids[:, :-1]) & mask[:, 1:]).any()
    assert (batch["obs"].numpy() == ids[..., None]).all()
    assert (batch["next_obs"].numpy() == (following(ids) * mask)[..., None]).all()
    order = np.argsort(ids[:, 0])
    return ids[order, 0], mask[order].sum(1), batch.info.key.numpy()[order]


def whole_lengths(starts, window, last):
    """Of windows in lanes with no gap, whose last step is number `last`."""
    to_the_end = EPISODE - (starts % LANE + starts // LANE) % EPISODE
    return np.minimum(np.minimum(to_the_end, window), last + 1 - starts % LANE)
