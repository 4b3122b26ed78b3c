"""The compiled loops that chain steps by lane, compute their advantages, and cut sequences."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from millpond_core.data.arrays import Array, constant, frozen
from millpond_core.data.chunk import Chunk
from millpond_core.data.spec import RESERVED
from millpond_core.tensors.kernel import inlined, kernel

STEP = np.dtype(
    [
        ("version", "i8"),
        ("serial", "u4"),  # It rises in the order of closing, by exactly 1 only within a lane.
        ("advantage", "f4"),
        ("returns", "f4"),
        ("mask", "?"),
        ("first", "?"),
    ]
)
"""What is kept of a step, by its slot, besides its fields."""

OPEN = np.dtype(
    [
        ("previous", "i4"),  # The cell of the lane's step before this one, or the next free cell.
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
"""A cell: what is needed of a step only until its path closes. Cells are few, and are used again.

Cell 0 holds no step. Its `previous` is the first free cell, and its `slot` the highest cell so far.
"""

LANE = np.dtype(
    [
        ("newest", "i8"),  # The cell of its newest step.
        ("open", "i8"),  # How many of its steps are open.
        ("last_ended", "i8"),  # The cell of the newest open step that ended an episode.
        ("whole", "i8"),  # How many open steps there are up to and including that one.
        ("in_episode", "?"),
    ],
    align=True,
)
"""Where one lane stands."""

_LATER = np.dtype([("advantage", "f8"), ("to_go", "f8"), ("goes_on", "?")], align=True)
"""What a lane's backward scan carries from each step to the one before it.

`goes_on` is false at the start of the scan and after a censored step, where nothing is carried.
"""

Rule: TypeAlias = tuple[float, float, bool]
"""How targets are computed: gamma, lam, and whether returns are the reward-to-go."""

_DEFAULTS = {"reward": 0, "value": 0, "next_value": 0, "ticks": 1, "terminated": 0, "censored": 0}


class _Cell(NamedTuple):
    """The members of an `OPEN` that a step's targets depend on, for a step that is never open."""

    reward: float
    value: float
    next_value: float
    ticks: int
    terminated: bool
    ended: bool


@dataclass
class OpenLanes:
    """One writer's lanes, each a `LANE`, and the policy version of its newest chunk."""

    records: Array
    version: int | None = None

    @property
    def count(self) -> int:
        return len(self.records)


def inputs(chunk: Chunk) -> tuple[Array, ...]:
    """Returns a chunk's columns for `link` and `close_chunk`, with defaults for missing ones."""
    columns = []
    for name, default in _DEFAULTS.items():
        given = chunk.columns.get((name,))
        columns.append(
            constant(chunk.real.shape, default, RESERVED[name]) if given is None else frozen(given)
        )
    return *columns, chunk.ended


@inlined
def _set_targets(step: Any, cell: Any, rule: Rule, later: Any) -> None:
    """Gives a step its advantage and its value target, and updates `later` for the step before.

    Advantages are GAE (Schulman et al. 2016), with a step of d ticks discounted d times.
    """
    gamma, lam, monte_carlo = rule
    discount = gamma
    decay = gamma * lam
    if cell.ticks != 1:
        discount = discount**cell.ticks
        decay = decay**cell.ticks
    bootstrap = 0.0 if cell.terminated else cell.next_value
    delta = cell.reward + discount * bootstrap - cell.value
    if later.goes_on and not cell.ended:
        advantage = delta + decay * later.advantage
        to_go = cell.reward + discount * later.to_go
    else:
        advantage = delta
        to_go = cell.reward + discount * bootstrap
    if step.mask:
        step.advantage = advantage
        step.returns = to_go if monte_carlo else advantage + cell.value
    else:
        step.advantage = 0.0
        step.returns = 0.0
    later.advantage = advantage
    later.to_go = to_go
    later.goes_on = step.mask  # The step before a censored one is where its path really ends.


@inlined
def _note_arrival(step: Any, lane: Any, version: int, censored: bool, ended: bool) -> None:
    """Notes what is known of a lane's next step as it arrives."""
    step.version = version
    step.mask = not censored
    step.first = not lane.in_episode
    lane.in_episode = not ended


@kernel
def link(
    steps: Array, cells: Array, lanes: Array, slots: Array, columns: tuple[Array, ...], version: int
) -> None:
    """Chains a chunk's real steps, those with a slot in [T, B], onto their lanes."""
    reward, value, next_value, ticks, terminated, censored, ended = columns
    free = cells[0].previous
    used = cells[0].slot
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
            _note_arrival(steps[slot], lane, version, censored[t, b], ended[t, b])
            cell = cells[place]
            cell.previous = lane.newest
            cell.slot = slot
            cell.ticks = ticks[t, b]
            cell.reward = reward[t, b]
            cell.value = value[t, b]
            cell.next_value = next_value[t, b]
            cell.terminated = terminated[t, b]
            cell.ended = ended[t, b]
            lane.newest = place
            lane.open += 1
            if cell.ended:
                lane.last_ended = place
                lane.whole = lane.open
    cells[0].previous = free
    cells[0].slot = used


@kernel
def close(steps: Array, cells: Array, lanes: Array, cut: bool, rule: Rule, serial: int) -> Array:
    """Closes whole episodes, and with `cut` all other open steps. Returns slots lane by lane."""
    later = np.zeros(len(lanes), _LATER)
    end = 0
    for b in range(len(lanes)):
        end += lanes[b].open if cut else lanes[b].whole
    order = np.empty(end, np.int32)
    free = cells[0].previous
    for b in range(len(lanes) - 1, -1, -1):
        lane = lanes[b]
        place, count = (lane.newest, lane.open) if cut else (lane.last_ended, lane.whole)
        for position in range(end - 1, end - count - 1, -1):
            cell = cells[place]
            step = steps[cell.slot]
            order[position] = cell.slot
            step.serial = serial + position + b  # Adding `b` leaves a gap between lanes.
            _set_targets(step, cell, rule, later[b])
            # The cell joins the free list, and the scan moves to the step before.
            before = cell.previous
            cell.previous = free
            free = place
            place = before
        end -= count
        lane.open -= count
        lane.whole = 0
    cells[0].previous = free
    return order


@kernel
def close_chunk(
    steps: Array,
    lanes: Array,
    slots: Array,
    columns: tuple[Array, ...],
    version: int,
    rule: Rule,
    serial: int,
) -> Array:
    """Does what `link` and then `close` with `cut` would, for lanes that have no open steps.

    It chains nothing, and goes row by row as the chunk lies in memory, so it is much quicker.
    """
    reward, value, next_value, ticks, terminated, censored, ended = columns
    length, width = slots.shape
    counts = np.zeros(width, np.int64)
    for t in range(length):
        for b in range(width):
            if slots[t, b]:
                _note_arrival(steps[slots[t, b]], lanes[b], version, censored[t, b], ended[t, b])
                counts[b] += 1
    positions = np.cumsum(counts)  # Each lane's part of `order` is filled from its end.
    order = np.empty(positions[-1], np.int32)
    later = np.zeros(width, _LATER)
    for t in range(length - 1, -1, -1):
        for b in range(width):
            slot = slots[t, b]
            if slot == 0:
                continue
            step = steps[slot]
            positions[b] -= 1
            order[positions[b]] = slot
            step.serial = serial + positions[b] + b
            cell = _Cell(
                reward[t, b],
                value[t, b],
                next_value[t, b],
                ticks[t, b],
                terminated[t, b],
                ended[t, b],
            )
            _set_targets(step, cell, rule, later[b])
    return order


@kernel
def cut_sequences(serials: Array, may_start: Array, length: int) -> Array:
    """Finds where to cut steps in serving order into the longest sequences of up to `length`.

    Returns the bounds, from 0. They stop short of the end at a sequence that has no place to
    start, or to finish within `length`.
    """
    total = len(serials)
    bounds = np.zeros(total + 1, np.int64)
    count = 0
    start = 0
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
        bounds[count] = end
        start = end
    return bounds[: count + 1]


def compile_now() -> None:
    """Compiles the loops, so that the first chunk does not wait for that."""
    steps, cells, lanes = (np.zeros(1, each) for each in (STEP, OPEN, LANE))
    slots = np.zeros((1, 1), np.int64)
    columns = inputs(Chunk.of({"terminated": slots, "truncated": slots}))
    rule = 1.0, 1.0, False
    link(steps, cells, lanes, slots, columns, 0)
    close(steps, cells, lanes, True, rule, 0)
    close_chunk(steps, lanes, slots, columns, 0, rule, 0)
