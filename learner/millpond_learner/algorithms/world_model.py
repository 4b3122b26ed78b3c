"""Learns dynamics: from a window's first state, it rolls the recorded actions forward."""

from typing import Any

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from millpond_core.data.batch import Batch
from millpond_core.policies.builtin.dynamics import Dynamics
from millpond_core.policies.settings import DynamicsSettings
from millpond_core.tensors.selector import field_of, flags, norms, select
from millpond_learner.algorithms.off_policy import OffPolicyAlgorithm
from millpond_learner.algorithms.outcomes import PRIORITY, Metrics
from millpond_learner.settings import WorldModelSettings


class WorldModel(OffPolicyAlgorithm):
    Settings = WorldModelSettings
    static = True
    settings: WorldModelSettings
    policy: Dynamics

    def sample_options(self) -> dict[str, Any]:
        settings = self.settings
        selectors = settings.state, f"next_{settings.state}", settings.contacts, settings.forces
        fields = ["action", "terminated", "truncated", *map(field_of, filter(None, selectors))]
        return super().sample_options() | {"fields": fields}

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        settings = self.settings
        model = self.policy
        mask = self._trained_steps(batch)
        states, logits = model.rollout(select(batch, settings.state)[:, 0], batch["action"])
        # An entry that is not finite has no error, and is replaced before it is squared.
        recorded = select(batch, f"next_{settings.state}").float()
        counts = mask[..., None] & recorded.isfinite() & states.isfinite()
        difference = (states - recorded).where(counts, 0)
        errors = (difference.square() / (model.states.variance + 1e-8)).mean(2)
        loss_weight = mask * batch.info.weight[:, None] / mask.sum().clamp(min=1)
        loss = (errors * loss_weight).sum()
        metrics = {"state_loss": loss}
        if logits.shape[2]:
            touching = _contacts(batch, settings).float()
            missed = binary_cross_entropy_with_logits(logits, touching, reduction="none").mean(2)
            metrics["contact_loss"] = (missed * loss_weight).sum()
            loss = loss + self.scheduled["contact_coef"] * metrics["contact_loss"]
        return loss, metrics | {PRIORITY: errors.sum(1) / mask.sum(1).clamp(min=1)}

    def _trained_steps(self, batch: Batch) -> Tensor:
        mask: Tensor = batch.info.mask
        if self.settings.skip_ending_steps:
            mask = mask & ~(batch["terminated"] | batch["truncated"])
        return mask


def dynamics_settings(settings: WorldModelSettings, example: Batch) -> DynamicsSettings:
    """Returns the settings of the network to train, with the sizes that a batch shows."""
    select(example, f"next_{settings.state}")  # This refuses a state whose successor is not kept.
    return DynamicsSettings(
        state=settings.state,
        state_size=select(example, settings.state).shape[2],
        contact_count=_contacts(example, settings).shape[2],
        hidden=settings.hidden,
    )


def _contacts(batch: Batch, settings: WorldModelSettings) -> Tensor:
    """Returns which contacts touch, as [N, window, contacts]. There may be no contacts."""
    if settings.contacts:
        return flags(batch, settings.contacts)
    if settings.forces:
        return norms(batch, settings.forces, settings.force_width) > settings.contact_force
    mask: Tensor = batch.info.mask
    return mask[..., None][..., :0]
