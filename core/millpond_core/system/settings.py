"""The base of every settings model, and validation errors in the user's terms."""

import json
import math
from collections.abc import Mapping
from types import NoneType
from typing import Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from millpond_core.errors import ConfigError, suggest
from millpond_core.system.values import decode, encode

MAIN = "main"
"""The name of the learner whose policy actors follow, and so of that policy."""

DEFAULT_CHUNK_LENGTH = 32
"""The steps of each lane in a chunk, for actors and for other writers."""

DEFAULT_PREFETCH = 2
"""The batches that a server sends ahead of a sampler's need."""

MAX_PREFETCH = 64

DEVICE_PATTERN = r"^(auto|cpu|cuda(:\d+)?)$"


class Settings(BaseModel):
    """One section of a config."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, ser_json_inf_nan="constants"
    )

    @classmethod
    def parse(cls, values: Any, section: str) -> Self:
        """Reads the keys of a config's section.

        Args:
            values: The section, as a mapping of keys to values.
            section: Its dotted name, for messages.

        Raises:
            ConfigError: A key is unknown, missing or wrong. The message names the first such key.
        """
        if not isinstance(values, Mapping):
            raise ConfigError(f"{section} must be a section of keys, not {values!r}")
        for key in values:
            if key not in cls.model_fields:
                known = suggest(key, cls.model_fields)
                raise ConfigError(f'unknown config key "{section}.{key}"{known}')
        given = decode(values, section)
        for key, field in cls.model_fields.items():
            # A number must be finite, unless a user's class has an infinity as its default.
            if isinstance(given.get(key), float) and math.isinf(given[key]):
                if given[key] == field.default:
                    del given[key]
            elif key in given and _is_free_form(field.annotation):
                encode(given[key], f"{section}.{key}")  # This refuses what cannot be kept.
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            fault = error.errors()[0]
            key = ".".join([section, *map(str, fault["loc"])])
            if fault["type"] == "missing":
                raise ConfigError(f'config key "{key}" is required') from None
            given = f" = {fault['input']!r}" if fault["loc"] else ""
            reason = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
            if fault["type"] == "tuple_type":
                reason = f"should be a list, as in [{json.dumps(fault['input'], default=str)}]"
            raise ConfigError(f"{key}{given}: {reason}") from None

    def to_section(self) -> dict[str, Any]:
        """Returns plain values that `parse` reads back as these settings.

        They can be written as JSON or as TOML, which must keep the order of each mapping's keys.
        """
        fields = type(self).model_fields
        free = {key for key, field in fields.items() if _is_free_form(field.annotation)}
        typed = self.model_dump(mode="json", exclude=free)
        section = {}
        for key, field in fields.items():
            value = getattr(self, key) if key in free else typed[key]
            if get_origin(field.annotation) is tuple:
                value = list(value)
            is_off = value is None and NoneType in get_args(field.annotation)
            section[key] = "none" if is_off else encode(value, key)
        return section

    @field_validator("*", mode="before")
    @classmethod
    def _as_people_write_it(cls, value: Any, info: ValidationInfo) -> Any:
        """Takes "none" for None and a choice in any letter case, and refuses true for a number."""
        annotation = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and annotation in (int, float, int | None, float | None):
            raise ValueError("should be a number")
        if isinstance(value, str) and value.lower() == "none" and NoneType in get_args(annotation):
            return None  # TOML has no null.
        kinds = annotation, *get_args(annotation)
        choices = [each for kind in kinds if get_origin(kind) is Literal for each in get_args(kind)]
        if isinstance(value, str) and (value.lower() in choices or info.field_name == "device"):
            return value.lower()
        return value


def _is_free_form(annotation: Any) -> bool:
    """Tells whether a type leaves part of a value open, so that validation cannot restore it."""
    is_open = annotation in (Any, object, dict, list, tuple, set)
    return is_open or any(map(_is_free_form, get_args(annotation)))
