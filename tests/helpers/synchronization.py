"""Count, on a CPU, the operators that would make the host wait for a GPU."""

import traceback
from collections import Counter
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

DATA_DEPENDENT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
INDEX_OPERATORS = {"index", "index_put", "index_put_", "_index_put_impl_"}


def is_synchronizing(operator, arguments):
    name = operator.overloadpacket.__name__
    if name in INDEX_OPERATORS:
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    if name == "lift_fresh":  # a tensor from a Python list, which needs a blocking copy unless it is pinned first
        return arguments[0].dim() > 0 and all(frame.name != "copy_to_device" for frame in traceback.extract_stack())
    return name in ("is_nonzero", "item") or not DATA_DEPENDENT_TAGS.isdisjoint(operator.tags)


class SyncCounter(TorchDispatchMode):
    """`counts` has an entry for each synchronizing operator and the innermost line of the package that called it."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if is_synchronizing(operator, arguments):
            frames = [frame for frame in traceback.extract_stack() if "avdetect" in Path(frame.filename).parts]
            location = f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
            self.counts[operator.overloadpacket.__name__, location] += 1
        return operator(*arguments, **(options or {}))
