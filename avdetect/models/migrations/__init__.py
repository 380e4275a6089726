"""In-memory conversion of models and runs from earlier formats to the current one. Their logits do not change.

Each `format_N` module converts format N to format N + 1.
"""

from avdetect.models.config import MODEL_FORMAT
from avdetect.models.migrations import format_1, format_2
from avdetect.models.migrations.format_1 import State, Values
from avdetect.utils.errors import AvdetectError


def migrate_model(values: Values, state: State, source: str) -> tuple[Values, State]:
    """Convert the content of a model's `config.json`, and its tensors, to the current format."""
    try:
        if values["format"] == 1:
            values, state = format_1.convert_model(values, state)
        if values["format"] == 2:
            values = format_2.convert_config(values) | {"format": 3}
    except (KeyError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        raise AvdetectError(f"the model at {source} is damaged, or does not fit its architecture: {error!r}") from None
    if values["format"] != MODEL_FORMAT:
        raise AvdetectError(
            f"{source} has format {values['format']}, but the latest supported is {MODEL_FORMAT}; upgrade avdetect"
        )
    return values, state


def migrate_run_config(config: Values, saved_format: int) -> Values:
    """Convert the `config` of a `run.json` of `saved_format` to the current format."""
    if saved_format <= 1:
        config = format_1.convert_run_config(config)
    if saved_format <= 2:
        config = format_2.convert_run_config(config)
    return config
