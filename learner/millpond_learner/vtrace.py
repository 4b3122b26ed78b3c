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
    """Each step's value target less its value, and its advantage. All are [T, B].

    `ratio` is the action's probability now over what it was when taken. `error` is the one-step
    error `reward + discount * next_value - value`. `carry` is how much of the following step's
    correction reaches this one: `discount * lam`, and zero where the path ends. With ratios of 1
    both results are the GAE advantage.
    """
    rho = ratio.clamp(max=rho_max)
    trace = carry * ratio.clamp(max=c_max)
    correction = torch.cat([rho * error, torch.zeros_like(error[:1])])
    rows, traces = correction.unbind(), trace.unbind()
    for t in reversed(range(len(error))):
        rows[t].addcmul_(traces[t], rows[t + 1])
    return correction[:-1], rho * (error + carry * correction[1:])
