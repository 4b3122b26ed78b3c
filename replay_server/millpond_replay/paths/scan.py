"""The compiled loops over lanes and steps."""

import numpy as np

from millpond_core.arrays import Array, constant, frozen
from millpond_core.chunk import Chunk
from millpond_core.spec import RESERVED
from millpond_replay.kernel import kernel

STEP = np.dtype(
    [
        ("version", "i8"),
        ("serial", "u4"),  # rises in the order of closing, by exactly 1 within a lane
        ("advantage", "f4"),
        ("returns", "f4"),
        ("mask", "?"),
        ("first", "?"),
    ]
)
"""What is kept of a step, by its slot, besides its fields."""
OPEN = np.dtype(
    [
        ("previous", "i4"),  # the cell of the lane's step before this one, or the next free cell
        ("slot", "i4"),
        ("reward", "f4"),
        ("value", "f4"),
        ("next_value", "f4"),
        ("ticks", "i4"),
        ("terminated", "?"),
        ("ended", "?"),
    ],
    align=True,
)
"""What is needed only until a step's path closes. These cells are few, and are used again.

Cell 0 holds none: its `previous` is the first free cell, and its `slot` the last ever used.
"""
LANE = np.dtype(
    [
        ("newest", "i8"),  # the cell of its newest step
        ("open", "i8"),  # steps that are not closed yet
        ("last_ended", "i8"),  # the cell of the newest open step that ended an episode
        ("whole", "i8"),  # open steps up to and including that one
        ("in_episode", "?"),
    ],
    align=True,
)
_DEFAULTS = {"reward": 0, "value": 0, "next_value": 0, "ticks": 1, "terminated": 0, "censored": 0}


def inputs(chunk: Chunk) -> tuple[Array, ...]:
    """The columns that `link` takes."""
    given = (
        frozen(chunk[name]) if name in chunk else constant(chunk.real.shape, value, RESERVED[name])
        for name, value in _DEFAULTS.items()
    )
    return *given, chunk.ended


@kernel
def link(
    steps: Array, cells: Array, lanes: Array, slots: Array, columns: tuple[Array, ...], version: int
) -> None:
    """Chains a chunk's real steps, those with a slot in [T, B], onto their lanes."""
    reward, value, next_value, ticks, terminated, censored, ended = columns
    free, used = cells[0].previous, cells[0].slot
    for b in range(slots.shape[1]):
        lane = lanes[b]
        for t in range(slots.shape[0]):
            slot = slots[t, b]
            if slot == 0:
                continue
            if free:
                place = free
                free = cells[place].previous
            else:
                used += 1
                place = used
            step, cell = steps[slot], cells[place]
            step.version, step.mask, step.first = version, not censored[t, b], not lane.in_episode
            cell.previous, cell.slot, cell.ticks = lane.newest, slot, ticks[t, b]
            cell.reward = reward[t, b]
            cell.value = value[t, b]
            cell.next_value = next_value[t, b]
            cell.terminated, cell.ended = terminated[t, b], ended[t, b]
            lane.newest, lane.in_episode = place, not cell.ended
            lane.open += 1
            if cell.ended:
                lane.last_ended, lane.whole = place, lane.open
    cells[0].previous, cells[0].slot = free, used


@kernel
def close(
    steps: Array,
    cells: Array,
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
    end = 0
    for b in range(len(lanes)):
        end += lanes[b].open if cut else lanes[b].whole
    order, free = np.empty(end, np.int32), cells[0].previous
    for b in range(len(lanes) - 1, -1, -1):
        lane = lanes[b]
        place, count = (lane.newest, lane.open) if cut else (lane.last_ended, lane.whole)
        advantage, to_go, goes_on = 0.0, 0.0, False
        for position in range(end - 1, end - count - 1, -1):
            cell = cells[place]
            step = steps[cell.slot]
            order[position], step.serial = cell.slot, serial + position + b
            discount, decay = gamma, gamma * lam
            if cell.ticks != 1:
                discount, decay = discount**cell.ticks, decay**cell.ticks
            bootstrap = 0.0 if cell.terminated else cell.next_value
            delta = cell.reward + discount * bootstrap - cell.value
            if goes_on and not cell.ended:
                advantage, to_go = delta + decay * advantage, cell.reward + discount * to_go
            else:
                advantage, to_go = delta, cell.reward + discount * bootstrap
            if step.mask:
                step.advantage = advantage
                step.returns = to_go if monte_carlo else advantage + cell.value
            else:
                step.advantage, step.returns = 0.0, 0.0
            # The step before a censored one is where its path really ends.
            goes_on = step.mask
            place, cell.previous, free = cell.previous, free, place
        end -= count
        lane.open -= count
        lane.whole = 0
    cells[0].previous = free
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
            if position == total or serials[position] != np.uint32(serials[position - 1] + 1):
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
    steps, cells, lanes = (np.zeros(1, each) for each in (STEP, OPEN, LANE))
    slots = np.zeros((1, 1), np.int64)
    link(steps, cells, lanes, slots, inputs(Chunk.of({"terminated": slots, "truncated": slots})), 0)
    close(steps, cells, lanes, True, 1.0, 1.0, False, 0)
