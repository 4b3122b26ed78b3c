"""Batches that have only the two observations of each n-step transition."""

import pytest
import torch

from millpond import WindowTable
from millpond_learner.maths.n_step import n_step
from numbered import Numbered, ends
from support import DEVICES


def filled(device, **settings):
    table = WindowTable("w", 500, window=3, seed=0, device=device, scorer="events", **settings)
    columns = Numbered(4, width=64).chunk(100)
    censored = ends(columns["id"]) & (columns["id"] % 2 == 0)
    columns |= {"censored": censored, "truncated": censored, "action": columns["id"]}
    table.write(columns | {"terminated": columns["terminated"] & ~censored})
    return table


@pytest.mark.parametrize("compress", ["none", ["obs"]], ids=str)
@pytest.mark.parametrize("device", DEVICES)
def test_they_give_the_targets_that_whole_windows_do(device, compress):
    whole, short = (
        filled(device, compress=compress, keep_prob=1).sample(400, transitions=each)
        for each in (False, True)
    )
    assert set(whole.info.source.tolist()) == {0, 1, 2}
    assert [short[name].shape[1] for name in ("obs", "next_obs", "reward")] == [1, 1, 3]
    torch.testing.assert_close(n_step(short, 0.9), n_step(whole, 0.9), rtol=0, atol=0)


def test_through_a_server_the_first_step_is_the_one_after_the_history(serve):
    batch = next(serve(filled("cpu", history=2)).sample("w", 50, transitions=True))
    assert batch["obs"][:, 0, 0].equal(batch["id"][:, 2])
