"""The base of every config section."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from avdetect.utils.errors import AvdetectError


class Settings(BaseModel):
    """Immutable settings that reject unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def pin_revisions(self) -> Self:
        """Return these settings with each pretrained model pinned to its current revision."""
        return self

    @classmethod
    def parse(cls, values: Mapping[str, Any], source: str, section: str = "") -> Self:
        """Validate `values`, naming each bad key as it is written in `source`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = []
            for problem in error.errors():
                key = ".".join(str(name) for name in (section, *problem["loc"]) if name != "")
                cause = "unknown key" if problem["type"] == "extra_forbidden" else problem["msg"]
                problems.append(f"{key}: {cause}" if key else cause)
            raise AvdetectError(f"{source}: {'; '.join(problems)}") from None
