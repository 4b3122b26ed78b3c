"""Twelve known steps of two lanes, and what each kind of table must make of them.

A step's id is 100 times its lane plus its time, and every field follows from the id.
Lane 0 terminates at time 4 and lane 1 is truncated at time 6. Their second episodes stay open.
"""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

LENGTH = 12
CHUNK_LENGTH = 4
IDS = np.arange(LENGTH)[:, None] + np.array([0, 100])
TERMINATED = 4
TRUNCATED = 106
PATH_ENDS = (TERMINATED, TRUNCATED, 11, 111)

GAMMA = 0.9
LAM = 0.5
PATH_SETTINGS = {
    "gamma": GAMMA,
    "lam": LAM,
    "whole_episodes": True,
    "compress": ["frame"],
    "device": "cpu",
}
WINDOW = 3
WINDOW_SETTINGS = {
    "capacity": 16,  # so the ring loses the first chunk
    "window": WINDOW,
    "alpha": 1,
    "scorer": {"kind": "events", "reward": "none"},  # marks the windows in which an episode ends
    "keep_prob": 1,
    "archive_capacity": 8,
    "compress": ["frame"],
    "device": "cpu",
    "seed": 0,
}
IN_THE_RING = sorted(IDS[CHUNK_LENGTH:].flat)
ARCHIVED = [2, 3, 4, 104, 105, 106]


def fields_of(ids):
    ended = np.isin(ids, (TERMINATED, TRUNCATED))
    following = np.where(ended, -ids, ids + 1)  # a final observation is like no other
    return {
        "id": ids,
        "obs": _observations(ids),
        "next_obs": _observations(following),
        "frame": (ids[..., None, None] + np.eye(32)).astype(np.uint8),
        "reward": (ids % 7).astype(np.float32),
        "value": (ids / 8).astype(np.float32),
        "next_value": (following / 8).astype(np.float32),
        "terminated": ids == TERMINATED,
        "truncated": ids == TRUNCATED,
    }


def state_before(ids):
    return {"hidden": (ids[..., None] + np.array([0.25, 0.5])).astype(np.float32)}


def write_all(writer):
    for ids in np.split(IDS, LENGTH // CHUNK_LENGTH):
        writer.write(fields_of(ids), state=state_before(ids[0]), version=1)
    writer.flush()


def priority_of(ids):
    return ids + 2.0


def plain(batch):
    """Turns a batch into arrays, which can travel between processes that run different code."""
    names = (
        ["mask", "key", "source", "priority", "probability", "weight"]
        if hasattr(batch.info, "key")
        else ["mask", "advantage", "returns", "version", "first"]
    )
    found = {name: getattr(batch.info, name) for name in names}
    found |= getattr(batch.info, "state", None) or {}
    arrays = {name: each.numpy() for name, each in (found | {**batch}).items() if each is not None}
    return arrays | {"sources": getattr(batch.info, "sources", None)}


def check_paths(batch):
    """Asserts that a batch has each step once, with its fields, version and advantage."""
    mask = batch["mask"]
    ids = batch["id"][mask]
    assert sorted(ids) == sorted(IDS.flat)
    _check_fields(batch)
    advantages = np.array([_advantage(each) for each in ids])
    assert_allclose(batch["advantage"][mask], advantages, rtol=1e-5, atol=1e-5)
    assert_allclose(batch["returns"][mask], advantages + ids / 8, rtol=1e-5, atol=1e-5)
    assert_array_equal(batch["version"][mask], 1)


def check_sequences(batch):
    """Asserts the same of a batch of sequences, and that each starts from the right state."""
    check_paths(batch)
    first_ids = batch["id"][batch["first"] & batch["mask"]]
    assert sorted(first_ids) == [0, TERMINATED + 1, 100, TRUNCATED + 1]
    starts = batch["id"][0]
    assert sorted(starts) == [0, 4, 5, 8, 100, 104, 107, 108]
    starts_a_chunk = (starts % CHUNK_LENGTH == 0)[:, None]
    assert_array_equal(batch["hidden"], state_before(starts)["hidden"] * starts_a_chunk)


def check_windows(batch):
    """Asserts that each window has the steps that follow its first, up to its path's end."""
    starts = batch["id"][:, :1]
    ends = np.array([[min(end for end in PATH_ENDS if end >= start)] for start in starts.flat])
    ids = starts + np.arange(WINDOW)
    assert_array_equal(batch["mask"], ids <= ends)
    assert_array_equal(batch["id"], ids * batch["mask"])
    _check_fields(batch)


def _check_fields(batch):
    mask = batch["mask"]
    for name, expected in fields_of(batch["id"][mask]).items():
        assert_array_equal(batch[name][mask], expected, err_msg=name, strict=True)
        assert not batch[name][~mask].any(), f"the padding of {name} is not zeros"


def _observations(ids):
    return (ids[..., None] * np.array([1, 0.5, -2])).astype(np.float32)


def _advantage(step_id):
    step = fields_of(np.array(step_id))
    next_value = 0 if step["terminated"] else step["next_value"]
    delta = float(step["reward"] + GAMMA * next_value - step["value"])
    return delta if step_id in PATH_ENDS else delta + GAMMA * LAM * _advantage(step_id + 1)
