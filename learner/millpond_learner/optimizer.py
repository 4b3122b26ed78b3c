"""Adam, with gradient clipping and a learning rate that can fall linearly to zero."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from millpond_core.arrays import Array
from millpond_learner.settings import OptimizerSettings

_ADAM: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-5,
    "weight_decay": 0.0,
    "amsgrad": False,
    "maximize": False,
}
_ZERO, _ONE = torch.zeros(()), torch.ones(())


class Optimizer:
    """Calls torch's fused kernel directly.

    For a small network the `torch.optim.Adam` class and `clip_grad_norm_` spend a tenth of each
    step in Python, and the class takes over a second to import the compiler.
    """

    def __init__(self, module: torch.nn.Module, settings: OptimizerSettings) -> None:
        self._settings, self._rate = settings, settings.learning_rate
        self._parameters: list[Tensor] = [p for p in module.parameters() if p.requires_grad]
        self._moments = [
            (torch.zeros_like(p), torch.zeros_like(p), torch.zeros((), device=p.device))
            for p in self._parameters
        ]
        # The kernel walks a gradient in its parameter's memory order, and overwrites it.
        self._gradients = [torch.empty_like(p) for p in self._parameters]
        self._joined: Array | None = None
        self._skips: list[Tensor] = []

    def count_steps(self) -> tuple[int, int]:
        """Those skipped and those tried, since the last call."""
        skips, self._skips = self._skips, []
        return int(torch.stack(skips).sum()) if skips else 0, len(skips)

    def schedule(self, progress: float) -> float:
        """Sets the learning rate for this point of the run, and returns it."""
        if self._settings.decay_learning_rate:
            self._rate = self._settings.learning_rate * (1 - progress)
        return self._rate

    def state_dict(self) -> dict[str, Any]:
        return {"moments": self._moments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for ours, saved in zip(self._moments, state["moments"], strict=True):
            for tensor, values in zip(ours, saved, strict=True):
                tensor.copy_(values)

    def step(self, loss: Tensor) -> None:
        """Parameters that the loss does not depend on stay as they are, and so do all of them if
        the loss or a gradient is not finite.
        """
        found = torch.autograd.grad(loss, self._parameters, allow_unused=True)
        used = [
            (gradient, parameter, own, *moments)
            for gradient, parameter, own, moments in zip(
                found, self._parameters, self._gradients, self._moments, strict=True
            )
            if gradient is not None
        ]
        given, parameters, gradients, firsts, seconds, counts = map(list, zip(*used, strict=True))
        with torch.no_grad():
            torch._foreach_copy_(gradients, given)
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients))).float()
            limit = self._settings.max_grad_norm
            excess = None if limit is None else (norm / limit).clamp(min=1)
            self._skips.append(((norm + loss) * 0).isnan().float())
            adam(
                *(parameters, gradients, firsts, seconds, [], counts),
                fused=True,
                grad_scale=excess,  # the kernel divides the gradients by it
                found_inf=self._skips[-1],
                lr=self._rate,
                **_ADAM,
            )

    def host_gradients(self) -> dict[Tensor, Tensor]:
        """Where to put each parameter's gradient for `step_on_host`. The parameters must all be
        contiguous float32 on the CPU.
        """
        if self._joined is None:
            sizes = [p.numel() for p in self._parameters]
            self._joined = np.zeros(sum(sizes), np.float32)
            parts = torch.from_numpy(self._joined).split(sizes)
            self._gradients = list(map(Tensor.view_as, parts, self._parameters))
        return dict(zip(self._parameters, self._gradients, strict=True))

    def step_on_host(self, loss: float) -> None:
        """As `step`, in a quarter of its time, because reading the norm waits for no device."""
        assert self._joined is not None
        with np.errstate(all="ignore"):
            norm = math.sqrt(self._joined.dot(self._joined))
        if not math.isfinite(norm + loss):
            self._skips.append(_ONE)
            return
        self._skips.append(_ZERO)
        if (limit := self._settings.max_grad_norm) is not None and norm > limit:
            self._joined *= limit / norm
        firsts, seconds, counts = zip(*self._moments, strict=True)
        with torch.no_grad():
            torch._foreach_add_(counts, [_ONE] * len(counts))
            torch._fused_adam_(
                self._parameters,
                self._gradients,
                firsts,
                seconds,
                [],
                counts,
                lr=self._rate,
                **_ADAM,
            )
