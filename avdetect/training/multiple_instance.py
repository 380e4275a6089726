"""Multiple-instance labels: the face or the voice of a clip is fake, and the manifest does not say which."""

import torch
from torch import Tensor

from avdetect.data.labels import Labels
from avdetect.data.samples import Example
from avdetect.models.hashformer.network import AUDIO, STREAMS, VIDEO

# The other track's logit when the model has none for it. At even odds, a face that resembles the real ones is still
# learned as real. A voice is excluded from the loss, because most fake videos keep their real voice.
UNOBSERVED_VOICE_LOGIT = 0.0
UNOBSERVED_FACE_LOGIT = torch.nan


def get_stem_label(labels: Labels, stream: str) -> float:
    """Return the class under which a stem that is trained alone draws a sample, or NaN if it cannot use the sample."""
    return 1.0 if labels.is_unattributed and stream != AUDIO else labels.get_subset_label([stream])


def get_other_logits(example: Example, stream: str, stream_logits: dict[str, Tensor] | None = None) -> Tensor:
    """Return the `other_logits` of `compute_multiple_instance_bce` for `stream`, [windows].

    `stream_logits` holds the model's logits by stream, [windows] each, if it has any.
    """
    present = example.batch.present
    other_track = VIDEO if stream == AUDIO else AUDIO
    unobserved_logit = UNOBSERVED_FACE_LOGIT if stream == AUDIO else UNOBSERVED_VOICE_LOGIT
    other_logits = torch.full_like(example.target, unobserved_logit)
    if stream_logits:
        other_logits = torch.where(present[other_track], stream_logits[other_track].detach().float(), other_logits)
    return other_logits.masked_fill(~(example.unattributed & present[stream]), torch.nan)


def get_dropped_logits(example: Example, other_logits: dict[str, Tensor]) -> Tensor:
    """Return the `other_logits` for the clip's logit, [windows], given those for each stream.

    They are NaN except where a multiple-instance sample retains only its face or only its voice. Without those
    samples, the clip loss would see only real examples of such a subset of streams.
    """
    retained_logits = torch.stack([other_logits[stream] for stream in STREAMS], dim=1)
    first_retained = example.stream_mask.int().argmax(dim=1, keepdim=True)
    return retained_logits.gather(1, first_retained)[:, 0].masked_fill(~example.target.isnan(), torch.nan)
