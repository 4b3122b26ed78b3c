"""The section [tables.NAME.scorer], and the scorers that it can name."""

from typing import Self

from pydantic import Field, model_validator

from millpond_core.system.plugins import Registry
from millpond_core.system.settings import Settings
from millpond_core.tensors.selector import Selector

# These are the sources that a table has besides its archives, so no mark may have their names.
RING = "ring"
EVENT = "event"


class ScorerSettings(Settings):
    """The keys of a [tables.NAME.scorer] section, as a pydantic model.

    A scorer with keys of its own subclasses this, and names the subclass as its `Settings`.

    Attributes:
        kind: The name that the scorer is registered under.
    """

    kind: str = "events"


class EventSettings(ScorerSettings):
    reward: Selector | None = "reward"
    reward_above: float | None = 0.0
    reward_below: float | None = 0.0
    truncations: bool = True


class ContactSettings(ScorerSettings):
    contacts: Selector | None = None
    forces: Selector | None = None
    force_width: int = Field(3, ge=1)
    vertical_speed: Selector | None = None
    contact_force: float = Field(0.0, ge=0)
    impact_force: float = Field(200.0, ge=0)
    jolt_speed: float = Field(0.6, ge=0)
    rare_flight: int = Field(2, ge=1)

    collision: Selector | None = None
    collision_valid: Selector | None = None

    uphill: Selector | None = None
    uphill_transition: Selector | None = None
    crossed_top: Selector | None = None
    displacement: Selector | None = None
    moving_distance: float = Field(0.001, ge=0)

    @model_validator(mode="after")
    def _has_its_inputs(self) -> Self:
        if not (self.contacts or self.forces):
            raise ValueError("the contact scorer needs contacts, forces, or both")
        if self.collision_valid and not self.collision:
            raise ValueError("collision_valid needs collision")
        course = self.uphill, self.displacement, self.uphill_transition or self.crossed_top
        if any(course) and not all(course):
            raise ValueError(
                "a course needs uphill, displacement, and uphill_transition or crossed_top"
            )
        return self


SCORERS: Registry[ScorerSettings] = Registry("scorer", key="kind", default=ScorerSettings().kind)
SCORERS.register("contact", "millpond_replay.tables.scorers.contact:ContactScorer", ContactSettings)
SCORERS.register("events", "millpond_replay.tables.scorers.events:EventScorer", EventSettings)
