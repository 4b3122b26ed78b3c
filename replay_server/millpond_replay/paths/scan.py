"""The compiled loops over lanes and steps. They run on the host, where chunks arrive."""

import numpy as np

from millpond_core.arrays import Array
from millpond_replay.kernel import kernel

STEP = np.dtype(
    [
        ("previous", "i8"),  # the slot of the lane's step before this one
        ("serial", "i8"),  # rises in the order of closing, by exactly 1 within a lane
        ("version", "i8"),
        ("reward", "f4"),
        ("value", "f4"),
        ("next_value", "f4"),
        ("ticks", "i4"),
        ("advantage", "f4"),
        ("returns", "f4"),
        ("terminated", "?"),
        ("ended", "?"),
        ("mask", "?"),
        ("first", "?"),
    ],
    align=True,
)
LANE = np.dtype(
    [
        ("newest", "i8"),  # the slot of its newest step
        ("open", "i8"),  # steps that are not closed yet
        ("last_ended", "i8"),  # the slot of the newest open step that ended an episode
        ("whole", "i8"),  # open steps up to and including that one
        ("in_episode", "?"),
    ],
    align=True,
)


@kernel
def link(
    steps: Array,
    lanes: Array,
    slots: Array,
    numbers: Array,
    ticks: Array,
    flags: Array,
    version: int,
) -> None:
    """Chains a chunk's real steps, those with a slot in [T, B], onto their lanes.

    `numbers` stacks reward, value and next_value; `flags` stacks terminated, ended and censored.
    """
    for t in range(slots.shape[0]):
        for b in range(slots.shape[1]):
            slot = slots[t, b]
            if slot == 0:
                continue
            step, lane = steps[slot], lanes[b]
            step.previous, step.version, step.ticks = lane.newest, version, ticks[t, b]
            step.reward = numbers[0, t, b]
            step.value = numbers[1, t, b]
            step.next_value = numbers[2, t, b]
            step.terminated, step.ended = flags[0, t, b], flags[1, t, b]
            step.mask = not flags[2, t, b]
            step.first = not lane.in_episode
            lane.newest, lane.in_episode = slot, not step.ended
            lane.open += 1
            if step.ended:
                lane.last_ended, lane.whole = slot, lane.open


@kernel
def close(
    steps: Array,
    lanes: Array,
    cut: bool,
    gamma: float,
    lam: float,
    monte_carlo: bool,
    serial: int,
) -> Array:
    """Closes whole episodes, and with `cut` all other open steps. Returns slots lane by lane.

    Advantages are GAE (Schulman et al. 2016), with a step of d ticks discounted d times.
    """
    total = 0
    for b in range(len(lanes)):
        total += lanes[b].open if cut else lanes[b].whole
    order = np.empty(total, np.int64)
    start = 0
    for b in range(len(lanes)):
        lane = lanes[b]
        slot, count = (lane.newest, lane.open) if cut else (lane.last_ended, lane.whole)
        advantage, to_go, goes_on = 0.0, 0.0, False
        for position in range(start + count - 1, start - 1, -1):
            step = steps[slot]
            order[position], step.serial = slot, serial + position + b
            discount, decay = gamma, gamma * lam
            if step.ticks != 1:
                discount, decay = discount**step.ticks, decay**step.ticks
            bootstrap = 0.0 if step.terminated else step.next_value
            delta = step.reward + discount * bootstrap - step.value
            if goes_on and not step.ended:
                advantage, to_go = delta + decay * advantage, step.reward + discount * to_go
            else:
                advantage, to_go = delta, step.reward + discount * bootstrap
            if step.mask:
                step.advantage = advantage
                step.returns = to_go if monte_carlo else advantage + step.value
            else:
                step.advantage, step.returns = 0.0, 0.0
            # The step before a censored one is where its path really ends.
            goes_on, slot = step.mask, step.previous
        start += count
        lane.open -= count
        lane.whole = 0
    return order


@kernel
def cut_sequences(serials: Array, may_start: Array, length: int) -> Array:
    """Where to cut steps in serving order into the longest sequences of up to `length`.

    Returns the bounds, from 0. They stop short of the end at a sequence that has no place to
    start, or to finish within `length`.
    """
    total = len(serials)
    bounds = np.zeros(total + 1, np.int64)
    count = start = 0
    while start < total and may_start[start]:
        end = start
        for position in range(start + 1, min(start + length, total) + 1):
            if position == total or serials[position] != serials[position - 1] + 1:
                end = position
                break
            if may_start[position]:
                end = position
        if end == start:
            break
        count += 1
        bounds[count] = start = end
    return bounds[: count + 1]


def compile_now() -> None:
    """So that the first chunk does not wait for the compiler."""
    steps, lanes, grid = np.zeros(1, STEP), np.zeros(1, LANE), np.zeros((3, 1, 1))
    link(steps, lanes, grid[0].astype("i8"), grid.astype("f4"), grid[0].astype("i4"), grid > 0, 0)
    close(steps, lanes, True, 1.0, 1.0, False, 0)
