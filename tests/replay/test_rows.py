"""The compiled row copy against NumPy's indexing, and next_X against the values written."""

import numpy as np
import pytest

from millpond import PathTable
from millpond_core.data.arrays import frozen, to_numpy
from millpond_replay.tables.requests import Request
from millpond_replay.tables.rows.fast_copy import gather, patch, scatter
from support import DEVICES, chunk, store_of


@pytest.mark.parametrize("seed", range(20))
def test_the_row_copy_does_what_numpys_indexing_does(seed):
    rng = np.random.default_rng(seed)
    widths = rng.choice([0, 1, 2, 4, 8, 13, 16, 17, 68, 128, 129, 300], rng.integers(1, 20))
    widths[0] = 40_000 if seed < 4 else widths[0]  # A copy this long lets go of the GIL.
    starts = (np.cumsum(widths) - widths).tolist()
    rows = rng.integers(256, size=(200, widths.sum()), dtype=np.uint8)
    slots = rng.permutation(200)[: rng.choice([0, 1, 31, 32, 33, 150])]
    written = [rng.integers(256, size=(len(slots), width), dtype=np.uint8) for width in widths]
    expected = rows.copy()
    expected[slots] = np.hstack(written)

    scatter(rows, slots, [*zip(starts, map(frozen, map(np.ravel, written)), strict=True)])
    assert np.array_equal(rows, expected)
    read = np.zeros(len(slots) * widths.sum(), np.uint8)
    layout = np.stack([starts, widths, len(slots) * np.array(starts)], axis=1)
    gather(rows, slots[::-1].copy(), layout, read)
    assert np.array_equal(read, np.concatenate([column[::-1].ravel() for column in written]))
    places = rng.permutation(len(slots))
    patched = np.zeros_like(written[-1])
    patch(patched, places, rows, slots, starts[-1])
    assert np.array_equal(patched[places], written[-1])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(5))
def test_next_obs_is_right_in_whatever_order_batches_are_consumed_and_released(seed, device):
    """A step's next_obs is in the row of the following step, which may be served long before."""
    rng = np.random.default_rng(seed)
    table = PathTable("t", 1000, device=device)
    store, reserved, expected = store_of(table), [], {}
    for number in range(300):
        if len(table) < 50:
            obs = rng.integers(1, 10**9, (7, 2))
            next_obs = np.where(rng.random((6, 2)) < 0.1, -1, obs[1:])
            ends = {name: rng.random((6, 2)) < 0.1 for name in ("terminated", "skip")}
            columns = chunk(6, 2, start=12 * number, obs=obs[:-1], next_obs=next_obs, **ends)
            expected |= dict(zip(columns["id"].flat, next_obs.flat, strict=True))
            table.write(columns)
        request = Request(int(rng.integers(1, 6)))
        if reservation := store.reserve(request):
            got = store.gather(reservation, request).columns
            assert to_numpy(got["next_obs",]).tolist() == [expected[n] for n in got["id",].tolist()]
            reserved.append(reservation)
        while len(reserved) > 4:
            settle = store.release if rng.random() < 0.4 else store.consume
            settle(reserved.pop(rng.integers(len(reserved))))
    assert store.status()["sampled_steps"] > 400
    assert store.peak_rows < 70
