"""Run a plugin's file, with the modules that lie beside it."""

import hashlib
import importlib
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import cloudpickle

from strop.errors import PluginError, blaming
from strop.system.files import open_to_read

_loading = threading.RLock()
_sources: dict[Path, dict[Path, bytes]] = {}  # by folder that was put on the path: the modules read from it
_imported: dict[str, Path] = {}  # the folder of each of those that is in `sys.modules`
_editions: dict[Path, int] = {}  # how often a folder's modules were found edited


def load_file(path: Path) -> ModuleType:
    """Run a Python file as a module.

    Loading it again gives the same module, and so the same classes, until it or a module from its folder is edited.
    """
    try:
        with open_to_read(path.expanduser()) as file:
            source = file.read()
        path = path.expanduser().resolve()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise PluginError(f"the plugin {path} cannot be read: {cause}. Give the path of a Python file.") from None
    with _loading:
        digest = hashlib.sha256(os.fsencode(path) + source).hexdigest()[:16]
        name = f"strop_plugin_{digest}_{_edition(path.parent)}"
        if name not in sys.modules:
            module = ModuleType(name)
            sys.modules[name] = module  # dataclasses look their module up while it runs
            module.__file__ = str(path)
            try:
                with _importing_from(path.parent), blaming(f"the plugin {path.name}"):
                    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
            except BaseException:
                del sys.modules[name]
                raise
            cloudpickle.register_pickle_by_value(module)  # no other process can import it by this name
        return sys.modules[name]


def _edition(folder: Path) -> int:
    """Return a number that grows when a module from the folder is edited. They are then all imported afresh."""
    if any(not file.is_file() or file.read_bytes() != text for file, text in _sources.get(folder, {}).items()):
        _sources[folder] = {}
        _editions[folder] = _editions.get(folder, 0) + 1
        _forget([name for name, home in _imported.items() if home == folder])
    return _editions.get(folder, 0)


def _forget(names: list[str]) -> None:
    for name in names:
        del _imported[name]
        sys.modules.pop(name, None)


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """The folder comes first on the path, as a program's does. Afterwards it stays last, for imports in functions."""
    if str(folder) in sys.path and folder not in _sources:
        yield
        return
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    sources = _sources.setdefault(folder, {})
    _forget([name for name, home in _imported.items() if home != folder])  # two plugins may each have a `utils`
    before = set(sys.modules)
    importlib.invalidate_caches()
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        for name, file in _python_modules(folder, set(sys.modules) - before).items():
            sources[file] = file.read_bytes()
            _imported[name] = folder
            cloudpickle.register_pickle_by_value(sys.modules[name])  # as the plugin's own classes travel


def _python_modules(folder: Path, names: set[str]) -> dict[str, Path]:
    """Return the files of those modules that came from the folder.

    Packages with compiled parts are left out, since workers must import those themselves.
    """
    files = {
        name: Path(sys.modules[name].__file__ or "") for name in names if getattr(sys.modules[name], "__file__", None)
    }
    tops = {name: name.partition(".")[0] for name in files}
    compiled = {tops[name] for name, file in files.items() if file.suffix != ".py"}
    return {
        name: file
        for name, file in files.items()
        if tops[name] not in compiled and folder / tops[name] in (file.with_suffix(""), *file.parents)
    }
