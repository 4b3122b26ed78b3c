"""Learns dynamics: from a window's first state, it rolls the recorded actions forward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from millpond_core.batch import Batch
from millpond_core.policies.dynamics import Dynamics
from millpond_core.policies.settings import DynamicsSettings
from millpond_core.selector import field_of, flags, norms, select
from millpond_learner.off_policy import WindowAlgorithm
from millpond_learner.settings import WorldModelSettings


class WorldModel(WindowAlgorithm):
    Settings = WorldModelSettings
    settings: WorldModelSettings
    policy: Dynamics

    @classmethod
    def _own_model(cls, settings: Any, example: Callable[[], Batch]) -> DynamicsSettings:
        batch = example()
        select(batch, f"next_{settings.state}")  # refuses a state that has no next
        return DynamicsSettings(
            state=settings.state,
            state_size=select(batch, settings.state).shape[2],
            contact_count=_contacts(batch, settings).shape[2],
            hidden=settings.hidden,
        )

    def sample_options(self) -> dict[str, Any]:
        settings = self.settings
        selectors = settings.state, f"next_{settings.state}", settings.contacts, settings.forces
        fields = ["action", "terminated", "truncated", *map(field_of, filter(None, selectors))]
        return super().sample_options() | {"fields": fields}

    def learn(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        settings, model, mask = self.settings, self.policy, batch.info.mask
        if settings.skip_ending_steps:
            mask = mask & ~(batch["terminated"] | batch["truncated"])
        states, logits = model.rollout(select(batch, settings.state)[:, 0], batch["action"])
        # Chosen before any arithmetic: a step that is left out may hold NaN.
        actual = torch.where(
            mask[..., None], select(batch, f"next_{settings.state}").float(), states
        )
        errors = ((states - actual).square() / (model.states.variance + 1e-8)).mean(2)
        share = mask * batch.info.weight[:, None] / mask.sum().clamp(min=1)
        figures = {"state_loss": (loss := (errors * share).sum())}
        if logits.shape[2]:
            touching = _contacts(batch, settings).float()
            missed = binary_cross_entropy_with_logits(logits, touching, reduction="none").mean(2)
            figures["contact_loss"] = (missed * share).sum()
            loss = loss + settings.contact_coef * figures["contact_loss"]
        self._optimizer.step(loss)
        return errors.sum(1) / mask.sum(1).clamp(min=1), figures


def _contacts(batch: Batch, settings: WorldModelSettings) -> Tensor:
    """[N, window, contacts], of which there may be none."""
    if settings.contacts:
        return flags(batch, settings.contacts)
    if settings.forces:
        return norms(batch, settings.forces, settings.force_width) > settings.contact_force
    mask: Tensor = batch.info.mask
    return mask[..., None][..., :0]
