"""V-trace (Espeholt et al. 2018): targets for a policy other than the one that acted."""

import torch
from torch import Tensor


@torch.no_grad()
def vtrace(
    ratio: Tensor,
    error: Tensor,
    carry: Tensor,
    rho_max: float,
    c_max: float,
) -> tuple[Tensor, Tensor]:
    """Returns each step's value target minus its value, and its advantage. All are [T, B].

    With ratios of 1, both results are the GAE advantage.

    Args:
        ratio: The action's probability now, over its probability when it was taken.
        error: The one-step error, `reward + discount * next_value - value`.
        carry: How much of the following step's correction reaches this one. It is
            `discount * lam`, and zero where the path ends.
        rho_max: Clips the ratio that weights each error.
        c_max: Clips the ratio in the traces.
    """
    rho = ratio.clamp(max=rho_max)
    trace = carry * ratio.clamp(max=c_max)
    errors, traces = (rho * error).unbind(), trace.unbind()
    rows = [torch.zeros_like(error[0])]
    for t in reversed(range(len(error))):
        rows.append(errors[t].addcmul(traces[t], rows[-1]))
    correction = torch.stack(rows[::-1])
    return correction[:-1], rho * (error + carry * correction[1:])
