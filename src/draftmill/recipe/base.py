"""What all sections of a recipe have in common."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator

MAX_SEED = 2**31 - 1
MAX_NUMBER = 2**63 - 1


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    def revised(self, **changes: Any) -> Self:
        """Gives a copy with these keys changed. Unlike pydantic's `model_copy`, it is checked as a user's would be."""
        revised = self.model_validate({key: getattr(self, key) for key in self.model_fields_set} | changes)
        revised.__pydantic_private__ = self.__pydantic_private__
        return revised

    @field_validator("*", mode="before")
    @classmethod
    def _no_truth_value_for_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        # YAML reads `no` and `off` as False, which pydantic would take for 0.
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation not in (bool, bool | None):
            raise ValueError("this key takes no true or false; put quotes around text such as `no` or `on`")
        return value

    @field_validator("*")
    @classmethod
    def _within_64_bits(cls, value: Any) -> Any:
        if isinstance(value, int | float) and abs(value) > MAX_NUMBER:
            raise ValueError(f"input should be at most {MAX_NUMBER}")
        return value


def as_list(value: Any) -> Any:
    """Lets a key that takes a list take one item too."""
    return value if isinstance(value, list | tuple) else [] if value is None else [value]
