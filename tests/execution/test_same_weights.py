"""Eager, compiled and captured steps give the same results, on one rank and on two."""

import pytest
import torch

from fixed_batches import RECORDED, UPDATES, each_recording, on_ranks

CASES = ["ppo with all of those and masks", "impala", "dqn with masks", "r2d2 with an lstm", "sac"]


@pytest.mark.timeout(900)
@each_recording
@pytest.mark.parametrize("ranks", [1, 2])
def test_recorded_steps_do_what_eager_ones_do(ranks, device, compile, tmp_path):
    way = str(compile).lower()
    results = on_ranks(ranks, tmp_path, device, ["false", way], CASES)()
    for case in CASES:
        torch.testing.assert_close(
            *(results[n][case, way]["weights"] for n in (0, -1)), rtol=0, atol=0
        )
        for of_a_rank in results:
            eager, recorded = of_a_rank[case, "false"], of_a_rank[case, way]
            assert (eager.pop("execution"), recorded.pop("execution")) == (
                "eager",
                RECORDED[device],
            )
            assert eager["moved"] > 1e-3
            torch.testing.assert_close({case: recorded}, {case: eager}, rtol=1e-4, atol=2e-5)

    ppo = results[0][CASES[0], way]["metrics"]
    assert UPDATES < sum(each["gradient_steps"] for each in ppo) < UPDATES * 4 * 3
    assert len({each["learning_rate"] for each in ppo}) > 1
