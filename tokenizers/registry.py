"""The kinds of stem that a config can name."""

from .image import ImageSettings, SpectrumSettings
from .landmarks import LandmarkSettings
from .lips import LipsSettings, MouthSettings
from .movement import MovementSettings
from .spectrogram import PatchSettings, StepSettings
from .speech import SpeechSettings
from .texture import TextureSettings
from .tubelets import TubeletSettings

VideoStem = ImageSettings | TextureSettings | MouthSettings | TubeletSettings
AudioStem = SpeechSettings | SpectrumSettings | PatchSettings | StepSettings
LandmarkStem = LipsSettings | MovementSettings | LandmarkSettings
CurrentStem = VideoStem | AudioStem | LandmarkStem
