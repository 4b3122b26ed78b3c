"""The values of the keys `compile` and `precision`, which actors and learners both have."""

from typing import Literal, TypeAlias

Compile: TypeAlias = Literal["auto"] | bool
Precision: TypeAlias = Literal["auto", "float32", "bfloat16"]
