"""HashFormer's hyperparameters. A saved model that lacks a key gets its default, so the defaults must never change."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from avdetect.models.stem_settings import AnyStem
from avdetect.utils.settings import Settings

DINOV2_SHAPE = {"width": 384, "heads": 6, "head_size": 64, "inner": 1536, "geglu": False}
DINOV2_DEPTH = 12


class HashFormerSettings(Settings):
    stems: dict[str, AnyStem]
    depth: int = Field(default=2, ge=1, le=48)
    width: int = Field(default=128, ge=8, le=4096)
    heads: int = Field(default=4, ge=1, le=64)
    head_size: int = Field(default=32, ge=4, le=256)
    inner: int = Field(default=256, ge=8, le=16384)  # hidden size of the feed-forward layers
    geglu: bool = False
    backbone: Literal["dinov2-small"] | None = None  # its first `depth` blocks initialize the transformer
    rank: int = Field(default=0, ge=0, le=256)  # LoRA rank of the backbone's attention layers; 0 tunes all weights
    inner_rank: int = Field(default=0, ge=0, le=256)  # LoRA rank of the backbone's feed-forward layers
    fusion_tokens: int = Field(default=2, ge=1, le=256)  # per stream
    attention: Literal["sfa", "full"] = "sfa"
    # streams: one head per stream, plus a correction from the fusion head. fusion: the fusion head only, as published.
    readout: Literal["streams", "fusion"] = "streams"
    landmark_weight: float = Field(default=0.5, ge=0)  # on the landmarks' logit where the correlated video's is present
    video_gain: float = Field(default=1.0, gt=0)  # restores the scale that the video's logit loses in blending heads
    token_logits: bool = True
    codes: Literal["steps", "windows"] = "steps"
    centre_steps: bool = False  # subtract each step's mean over windows from its code
    bits: int = Field(default=64, ge=1, le=4096)
    shared_hash_head: bool = False
    dropout: float = Field(default=0.1, ge=0, lt=1)
    stem_dropout: float = Field(default=0.0, ge=0, lt=1)

    @field_validator("stems", mode="before")
    @classmethod
    def _drop_null_stems(cls, stems: object) -> object:
        """A config removes an inherited stem by setting it to null."""
        if not isinstance(stems, dict):
            return stems
        return {name: stem for name, stem in stems.items() if stem is not None}

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        has_dinov2_shape = all(getattr(self, key) == value for key, value in DINOV2_SHAPE.items())
        if self.backbone and (self.depth > DINOV2_DEPTH or not has_dinov2_shape):
            raise ValueError(
                f"backbone {self.backbone} requires a depth of at most {DINOV2_DEPTH} and {DINOV2_SHAPE}; "
                "for another size, set backbone to null"
            )
        if self.rank and not self.backbone:
            raise ValueError(f"rank must be 0 if backbone is null, got {self.rank}")
        for name in self.stems:
            if not name.isidentifier():
                raise ValueError(f"a stem's name must consist of letters, digits and _, got {name!r}")
        return self

    def pin_revisions(self) -> Self:
        return self.model_copy(update={"stems": {name: stem.pin_revisions() for name, stem in self.stems.items()}})
