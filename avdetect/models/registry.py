"""The registry of architectures. A model file can name only a registered one, so it cannot cause other imports."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from avdetect.models.base import Network
from avdetect.utils.errors import AvdetectError

ARCHITECTURES = {
    "hashformer": "avdetect.models.hashformer.network:HashFormer",
    "stem": "avdetect.models.stem_classifier:StemClassifier",
    "shield-v": "avdetect.models.shield_v.network:ShieldV",
    "vit-spoof": "avdetect.models.vit_spoof.network:VitSpoof",
    "truthlens": "avdetect.models.truthlens.network:TruthLens",
}
ENTRY_POINTS = "avdetect.detectors"
_registered: dict[str, type[Network]] = {}


def register(architecture: str) -> Callable[[type[Network]], type[Network]]:
    """Return a class decorator that registers a network under the name `architecture`, for configs and saved models."""
    if architecture in ARCHITECTURES:
        raise AvdetectError(f"{architecture} is a built-in architecture; choose another name")

    def register_network(network_type: type[Network]) -> type[Network]:
        _registered[architecture] = network_type
        return network_type

    return register_network


def load_plugin(module: str) -> None:
    """Import the user-specified `module`, so that it registers its networks.

    The working directory is searched only for a module that is not installed, and last, so that it shadows no library.
    """
    try:
        if find_spec(module.partition(".")[0]) is None:
            sys.path.append(str(Path.cwd()))
        import_module(module)
    except (ModuleNotFoundError, TypeError, ValueError) as error:
        raise AvdetectError(f"cannot import the plugin {module!r}: {error}") from error


def get_network_type(architecture: str) -> type[Network]:
    if architecture in ARCHITECTURES:
        module_name, class_name = ARCHITECTURES[architecture].split(":")
        return getattr(import_module(module_name), class_name)
    installed = entry_points(group=ENTRY_POINTS)
    plugin_names = {*_registered, *installed.names}
    if architecture not in plugin_names:
        known_names = ", ".join([*ARCHITECTURES, *sorted(plugin_names)])
        raise AvdetectError(
            f"unknown architecture {architecture!r}; known: {known_names}. "
            "For a custom architecture, install its package or pass its module to --plugin"
        )
    network_type = _registered.get(architecture) or installed[architecture].load()
    if not (isinstance(network_type, type) and issubclass(network_type, Network)):
        raise AvdetectError(f"the architecture {architecture!r} is not a subclass of avdetect.research.Network")
    return network_type
