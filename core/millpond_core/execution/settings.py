"""The values of the keys `compile` and `precision`, which actors and learners both have."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import ValidationError, ValidatorFunctionWrapHandler, WrapValidator


def _with_one_message(given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(given)
    except ValidationError:
        raise ValueError('should be "auto", true or false') from None


Compile: TypeAlias = Annotated[Literal["auto"] | bool, WrapValidator(_with_one_message)]
Precision: TypeAlias = Literal["auto", "float32", "bfloat16"]
