"""Digests of the code that predictions depend on: avdetect, its libraries, and plug-ins with their imports."""

import ast
import logging
import site
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path

from avdetect.utils.files import compute_digest, compute_file_sha256
from avdetect.version import IMPORT_TIME_NS

log = logging.getLogger(__name__)
PACKAGE_DIRECTORY = Path(__file__).parents[1]
MODULE_SUFFIXES = (".py", *EXTENSION_SUFFIXES)
# The libraries that decode media or run networks.
LIBRARIES = ("PIL", "ai_edge_litert", "av", "cv2", "numpy", "onnxruntime", "scipy", "timm", "torch", "transformers")


def compute_source_digest(plugin_modules: Collection[str] = ()) -> str:
    """Return a digest of the source of avdetect and `plugin_modules`. Equal code gives equal digests on any machine."""
    source_files, _ = _find_dependencies(plugin_modules)
    return _hash_files(source_files)


def compute_code_version(plugin_modules: Collection[str] = ()) -> str | None:
    """Return a digest of the source files and of the installed libraries.

    Return None if the files on disk may differ from the running code, in which case nothing may be cached.
    """
    if any(not getattr(sys.modules.get(name), "__file__", None) for name in plugin_modules):
        log.warning("The cache is disabled: the detector is not defined in a source file, so edits cannot be detected.")
        return None
    source_files, library_files = _find_dependencies(plugin_modules)
    for file in source_files:
        if file.stat().st_mtime_ns > IMPORT_TIME_NS:
            log.warning(f"The cache is disabled: {file} was modified after this process started.")
            return None
    # An upgrade replaces a library's top-level file. Hashing every file of torch would take seconds.
    library_states = sorted(f"{file} {file.stat().st_size} {file.stat().st_mtime_ns}" for file in library_files)
    return compute_digest(f"{_hash_files(source_files)} {library_states}")


def find_plugin_modules(objects: Iterable[object], components: Iterable[object] = ()) -> set[str]:
    """Return the modules outside avdetect that define the class of any of `objects`.

    The modules of base classes and of the classes of `components` are included, unless they are installed libraries.
    """
    objects = list(objects)
    modules = {type(instance).__module__ for instance in objects}
    classes = {base for instance in (*objects, *components) for base in type(instance).__mro__}
    for name in {class_.__module__ for class_ in classes}:
        file = getattr(sys.modules.get(name), "__file__", None)
        if not (file and _is_installed(Path(file))):
            modules.add(name)
    return {name for name in modules if not _is_excluded(_get_top_level_name(name))}


def _find_dependencies(plugin_modules: Collection[str]) -> tuple[set[Path], set[Path]]:
    """Return the source files, following the plug-ins' imports transitively, and each library's top-level file."""
    source_files = set(_list_module_files(PACKAGE_DIRECTORY))
    library_files = set()
    plugin_packages = set(map(_get_top_level_name, plugin_modules))
    pending = {*plugin_packages, *LIBRARIES}
    visited = set()
    while pending:
        name = pending.pop()
        visited.add(name)
        origin, directories = _locate_module(name)
        origin_files = {origin} if origin else set()
        is_library = name in LIBRARIES or any(map(_is_installed, origin_files or directories))
        if is_library and name not in plugin_packages:
            library_files |= origin_files
            continue
        files = {file for directory in directories for file in _list_module_files(directory)}
        files |= origin_files
        source_files |= files
        imported = {_get_top_level_name(module) for file in files for module in _find_imports(file)}
        pending |= {module for module in imported - visited if not _is_excluded(module)}
    return source_files, library_files


def _locate_module(name: str) -> tuple[Path | None, list[Path]]:
    """Return a top-level module's file and, for a package, its directories, without importing it."""
    if module := sys.modules.get(name):
        origin = vars(module).get("__file__")
        directories = vars(module).get("__path__")
    elif spec := find_spec(name):
        origin = spec.origin
        directories = spec.submodule_search_locations
    else:
        return None, []
    file = Path(origin) if origin and Path(origin).is_file() else None
    return file, [Path(directory) for directory in directories or ()]


def _find_imports(file: Path) -> Iterator[str]:
    """Yield the absolute imports of a source file, including those inside functions and `import_module("name")`."""
    nodes: Iterable[ast.AST] = ()
    with suppress(SyntaxError, ValueError):  # an extension module, or a file that cannot be imported either
        nodes = ast.walk(ast.parse(file.read_bytes()))
    for node in nodes:
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=str(module), level=0):
                yield module
            case ast.Call(
                func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(module)), *_],
            ):
                yield module


def _list_module_files(directory: Path) -> Iterator[Path]:
    for parent, subdirectories, names in directory.walk(follow_symlinks=True):
        subdirectories[:] = filter(str.isidentifier, subdirectories)
        files = (parent / name for name in names if name.endswith(MODULE_SUFFIXES))
        yield from filter(Path.is_file, files)


def _hash_files(files: Iterable[Path]) -> str:
    return compute_digest(" ".join(sorted(f"{file.name}:{compute_file_sha256(file)}" for file in files)))


def _get_top_level_name(module: str) -> str:
    return module.partition(".")[0]


def _is_excluded(top_level_name: str) -> bool:
    """Return whether a module is part of every code version, or is in the standard library."""
    return top_level_name in ("", "avdetect", *LIBRARIES) or top_level_name in sys.stdlib_module_names


def _is_installed(path: Path) -> bool:
    directories = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return any(map(path.is_relative_to, directories))
