import json
from types import SimpleNamespace

import numpy as np
import pytest

from millpond import PathTable
from millpond_core.data.batch import real_steps
from millpond_learner.algorithms.impala import targets
from millpond_learner.maths.batches import flattened
from millpond_learner.settings import ImpalaSettings, PathParameters
from support import ROOT

CASES = json.loads((ROOT / "tests/cases/advantages.json").read_text())
CRITIC = SimpleNamespace(value=lambda obs, state: obs)  # each observation is its own value


def vtrace_of(steps, ratio, gamma, lam, length=16, **clips):
    """Through a table, as padded sequences. `steps` is [T] for one lane, or [T, B]."""
    columns = {name: np.array(each).reshape(len(each), -1) for name, each in steps.items()}
    for name, source in (("obs", "value"), ("next_obs", "next_value")):
        columns[name] = columns.pop(source).astype(np.float32)
    columns["ratio"] = np.broadcast_to(np.reshape(ratio, (len(ratio), -1)), columns["obs"].shape)
    table = PathTable("paths", device="cpu")
    table.write(columns)
    batch = table.sample(length=length)
    flat = flattened(batch)
    paths = PathParameters(gamma, lam, length)
    found = targets(CRITIC, ImpalaSettings(**clips), paths, batch, flat["obs"], flat["ratio"])
    return [each[real_steps(flat)].numpy() for each in found]


def three_steps(terminated=(0, 0, 0), truncated=(0, 0, 0), next_value=(2, 3, 10)):
    flags = {"terminated": terminated, "truncated": truncated}
    return {"reward": [1, 1, 1], "value": [1, 2, 3], "next_value": next_value, **flags}


# With gamma 0.9 the one-step errors of `three_steps()` are 1.8, 1.7 and 7.
@pytest.mark.parametrize(
    ("steps", "settings", "returns", "advantage"),
    [
        # From the end: 0.25 * 7 = 1.75; 1 * 1.7 + 0.9 * 1 * 1.75 = 3.275; 0.9 + 0.45 * 3.275.
        (three_steps(), {}, [3.37375, 5.275, 4.75], [2.37375, 3.275, 1.75]),
        # The middle: 2 * 1.7 + 0.9 * 1.75 = 4.975, and its advantage 2 * (1.7 + 0.9 * 1.75).
        (three_steps(), {"rho_max": 2}, [4.13875, 6.975, 4.75], [3.13875, 6.55, 1.75]),
        # Traces of 0.9 * 0.25: 1.7 + 0.225 * 1.75 = 2.09375; 0.9 + 0.225 * 2.09375.
        (three_steps(), {"c_max": 0.25}, [2.371094, 4.09375, 4.75], [1.842188, 3.275, 1.75]),
        # Traces halved: 1.7 + 0.45 * 1.75 = 2.4875; 0.9 + 0.225 * 2.4875.
        (three_steps(), {"lam": 0.5}, [2.459688, 4.4875, 4.75], [1.459688, 2.4875, 1.75]),
        # A termination in the middle has the error 1 - 2, and nothing passes over it.
        (three_steps(terminated=(0, 1, 0)), {}, [1.45, 1, 4.75], [0.45, -1, 1.75]),
        # A truncation there takes the final observation's 20: 1 + 18 - 2 = 17.
        (
            three_steps(truncated=(0, 1, 0), next_value=(2, 20, 10)),
            {},
            [9.55, 19, 4.75],
            [8.55, 17, 1.75],
        ),
    ],
    ids=["clipped at 1", "rho_max", "c_max", "lam", "termination", "truncation"],
)
@pytest.mark.parametrize("length", [3, 5])
def test_values_worked_by_hand(steps, settings, returns, advantage, length):
    found = vtrace_of(steps, [0.5, 2, 0.25], 0.9, length=length, **{"lam": 1} | settings)
    np.testing.assert_allclose(found, [returns, advantage], atol=1e-5)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_with_no_lag_it_is_gae_with_ticks_and_censoring(case):
    steps, live = case["steps"], ~np.array(case["steps"]["censored"])
    returns, advantage = vtrace_of(steps, np.ones(len(live)), case["gamma"], case["lam"])
    np.testing.assert_allclose(
        [returns * live, advantage], [case["returns"], case["advantage"]], atol=1e-4
    )


@pytest.mark.parametrize("seed", range(5))
def test_it_is_the_papers_sum_over_later_steps(seed):
    rng, shape, gamma = np.random.default_rng(seed), (12, 4), 0.9
    reward, value, final = rng.normal(size=(3, *shape))
    ratio = rng.lognormal(size=shape)
    terminated, truncated = rng.random((2, *shape)) < 0.15
    ended = terminated | truncated
    following = np.where(ended, final, np.roll(value, -1, 0))
    expected = value.copy()
    for s, b in np.ndindex(shape):
        for t in range(s, shape[0]):
            error = reward[t, b] + gamma * following[t, b] * ~terminated[t, b] - value[t, b]
            trace = gamma ** (t - s) * np.minimum(ratio[s:t, b], 0.8).prod()
            expected[s, b] += trace * min(ratio[t, b], 1.5) * error
            if ended[t, b]:
                break
    steps = {"reward": reward, "value": value, "next_value": following}
    steps |= {"terminated": terminated, "truncated": truncated}
    returns, _ = vtrace_of(steps, ratio, gamma, 1.0, rho_max=1.5, c_max=0.8)
    np.testing.assert_allclose(returns.reshape(shape), expected, atol=1e-4)
