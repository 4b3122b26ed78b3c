"""Learning rates and loss coefficients that change as a run goes on."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias, get_args

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    TypeAdapter,
    ValidationError,
    WrapValidator,
)

from millpond_core.system.settings import Settings

_NUMBER: TypeAdapter[float] = TypeAdapter(Annotated[float, Field(ge=0, allow_inf_nan=False)])


class Schedule(Settings):
    """A number that goes from `start` to `end` over `run.steps`."""

    start: NonNegativeFloat
    end: NonNegativeFloat
    shape: Literal["linear", "cosine"] = "linear"


def value_at(setting: float | Schedule, progress: float) -> float:
    """Returns a setting's value when the fraction `progress` of the run is done."""
    if not isinstance(setting, Schedule):
        return setting
    done = progress if setting.shape == "linear" else (1 - math.cos(math.pi * progress)) / 2
    return setting.start + done * (setting.end - setting.start)


def scheduled_keys(settings: Settings) -> list[str]:
    """Returns the keys of the type `Scheduled` that have a value.

    A key counts even if a subclass declares it again as a float, to give it another default.
    """
    return [
        name
        for base in type(settings).__mro__
        for name, field in getattr(base, "model_fields", {}).items()
        if _admits_a_schedule(field.annotation) and getattr(settings, name) is not None
    ]


def _admits_a_schedule(annotation: Any) -> bool:
    return annotation is Schedule or any(map(_admits_a_schedule, get_args(annotation)))


def _as_number_or_schedule(given: Any, _: object) -> float | Schedule:
    """Reads one or the other, so that an error is about the form that was meant."""
    if isinstance(given, bool):
        raise ValueError("should be a number")
    if not isinstance(given, Mapping | Schedule):
        return _NUMBER.validate_python(given)
    try:
        return Schedule.model_validate(given)
    except ValidationError:
        raise ValueError(
            "a schedule has a start and an end that are not negative, and may have the shape "
            '"linear" or "cosine", as in { start = 0.01, end = 0, shape = "linear" }'
        ) from None


def _is_above_zero(rate: float | Schedule) -> float | Schedule:
    if value_at(rate, 0.5) == 0:
        raise ValueError("should be greater than 0")
    return rate


Scheduled: TypeAlias = Annotated[float | Schedule, WrapValidator(_as_number_or_schedule)]
"""The type of a setting that is a number or a schedule, and that is never negative.

A `GradientAlgorithm` keeps the present value of each such setting in `scheduled`, as a tensor.
"""

LearningRate: TypeAlias = Annotated[Scheduled, AfterValidator(_is_above_zero)]
