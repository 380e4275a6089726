"""The input tensors of a network."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from avdetect.recipes.base import PARENT_STREAMS, Window


@dataclass
class Batch:
    """Windows stacked by stream. `inputs[stream]` has a row for each window where `present[stream]` is true."""

    inputs: dict[str, Tensor]
    present: dict[str, Tensor]
    voice_over: Tensor
    memos: list[dict[Any, Any] | None] = field(default_factory=list)  # per window: a live session's cached results
    features: dict[str, Tensor] = field(default_factory=dict)  # by stem: cached features, when `inputs` is empty

    @classmethod
    def stack_windows(cls, windows: Sequence[Window], streams: Sequence[str]) -> "Batch":
        """Stack the arrays of `windows` that belong to `streams`."""
        auxiliary_names = [name for name, stream in PARENT_STREAMS.items() if stream in streams]
        inputs = {}
        for name in (*streams, *auxiliary_names):
            arrays = [window.inputs[name] for window in windows if name in window.inputs]
            if arrays:
                inputs[name] = torch.from_numpy(np.stack(arrays))
        present = {stream: torch.tensor([stream in window.inputs for window in windows]) for stream in streams}
        return cls(inputs, present, torch.tensor([window.voice_over for window in windows]))

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(
            {name: function(tensor) for name, tensor in self.inputs.items()},
            {name: function(tensor) for name, tensor in self.present.items()},
            function(self.voice_over),
            self.memos,
            {name: function(tensor) for name, tensor in self.features.items()},
        )

    def to(self, device: torch.device) -> "Batch":
        return self.map_tensors(lambda tensor: tensor.to(device, non_blocking=True))
