"""A scorer for legged and wheeled robots: contacts that change, flight, impacts and jolts."""

import torch
from torch import Tensor

from millpond_core.data.batch import Batch
from millpond_core.tensors.selector import field_of, flags, norms, select
from millpond_replay.tables.scorers.base import Scorer
from millpond_replay.tables.scorers.settings import ContactSettings

_INPUTS = (
    *("contacts", "forces", "vertical_speed", "collision", "collision_valid"),
    *("uphill", "uphill_transition", "crossed_top", "displacement"),
)


class ContactScorer(Scorer):
    """docs/scorers.md defines the rank and the marks.

    A step is live if no step up to and including it ended the episode.
    """

    Settings = ContactSettings
    settings: ContactSettings

    def __init__(self, settings: ContactSettings) -> None:
        super().__init__(settings)
        selectors = filter(None, (getattr(settings, name) for name in _INPUTS))
        self.reads = ("terminated", "truncated", *map(field_of, selectors))
        self.marks = ("rare", "success") if settings.uphill else ("rare",)

    def score(self, windows: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        settings = self.settings
        ends = windows["terminated"] | windows["truncated"]
        live = windows.info.mask & (ends.cumsum(1) == 0)
        score, rare = self._contact_events(windows, live, ends.any(1))

        not_past_the_end = ends.cumsum(1) - ends.long() == 0
        collisions = _flag(windows, settings.collision) & not_past_the_end
        if settings.collision_valid:
            collisions &= _flag(windows, settings.collision_valid)
        collided = collisions.any(1)
        score = score + 8 * collided
        if not (settings.uphill and settings.displacement):
            return score, {"rare": rare | collided}

        uphill = live & _flag(windows, settings.uphill)
        distance = select(windows, settings.displacement).double().square().sum(2).sqrt()
        moving = live & (distance > settings.moving_distance)
        crossing = _flag(windows, settings.uphill_transition) | _flag(windows, settings.crossed_top)
        success = (uphill & crossing).any(1)
        stuck = uphill.any(1) & ~moving.any(1)
        rank = score + 8 * success + 2 * (moving & uphill).any(1)
        return rank, {"rare": (rare & ~stuck) | collided, "success": success}

    def _contact_events(self, windows: Batch, live: Tensor, ended: Tensor) -> tuple[Tensor, Tensor]:
        settings = self.settings
        impact = jolt = torch.zeros_like(ended)
        if settings.forces:
            force = norms(windows, settings.forces, settings.force_width)
            contacts = force > settings.contact_force
            impact = (live & (force > settings.impact_force).any(2)).any(1)
        if settings.contacts:
            contacts = flags(windows, settings.contacts)
        if settings.vertical_speed:
            speed = select(windows, settings.vertical_speed).abs()
            jolt = (live & (speed > settings.jolt_speed).any(2)).any(1)
        changes = ((contacts[:, 1:] != contacts[:, :-1]).sum(2) * live[:, 1:]).sum(1)
        flight = (live & ~contacts.any(2)).sum(1)
        score = changes + flight + 2 * impact + 4 * ended
        rare = (flight >= settings.rare_flight) | impact | jolt | ended
        return score * live[:, 0], rare & live[:, 0]


def _flag(windows: Batch, selector: str | None) -> Tensor:
    """Returns [N, window], true where any of the selected entries is set."""
    if selector is None:
        return torch.zeros_like(windows.info.mask)
    return flags(windows, selector).any(2)
