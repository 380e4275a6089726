"""The settings of any stem that a config or a stored model can name, selected by `kind`."""

from typing import Annotated

from pydantic import Field

from avdetect.models.migrations.format_1_stems import Format1Stem
from avdetect.tokenizers.registry import CurrentStem

AnyStem = Annotated[CurrentStem | Format1Stem, Field(discriminator="kind")]
