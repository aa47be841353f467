"""This module gives each task file the modules that lie beside it, as they are on disk now.

Python keeps one module for a name, and never reads its file again. So a task imports in the ordinary way only while
that is sure to give it its own code. Otherwise its modules are loaded afresh, inside a package of their own. Nothing
is ever taken out of `sys.modules`, so the user's script and tasks that were loaded earlier keep what they have.
"""

import builtins
import importlib
import os
import sys
import sysconfig
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import cache_from_source, module_from_spec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import psutil

from episweep.sweep.blobs import fingerprint
from episweep.terminal import say

_STANDARD = sysconfig.get_path("stdlib")
# The files behind each name that a task may import in the ordinary way, with the content that they had then.
_ordinary: dict[str, dict[Path, bytes]] = {}
_packages: dict[str, "_Package"] = {}


def is_library(file: str) -> bool:
    """Whether a file is part of Python or of an installed package, and so not the user's own."""
    return file.startswith(_STANDARD) or bool({"site-packages", "dist-packages"} & set(Path(file).parts))


def files_of(root: Path, name: str) -> list[Path]:
    """The files of the module, or the whole package, that has this top-level name in `root`."""
    return [*root.glob(f"{name}.py"), *(root / name).rglob("*.py")]


def builtins_for(root: Path, code: Mapping[Path, bytes]) -> dict[str, Any]:
    """The `__builtins__` to run a task file with. `code` has the files in `root` that it can import."""
    importlib.invalidate_caches()
    by_name: dict[str, dict[Path, bytes]] = {}
    for file, content in code.items():
        by_name.setdefault(file.relative_to(root).parts[0].removesuffix(".py"), {})[file] = content
    own = {name: files for name, files in by_name.items() if not _belongs_to_a_library(root, name)}
    if all(_imports_rightly(root, name, files) for name, files in own.items()):
        _ordinary.update(own)
        for file in code:
            _drop_stale_bytecode(file)
        hides = any(PathFinder.find_spec(name, [str(root)]) for name in _ordinary.keys() - own.keys())
        _add_to_path(root, first=not hides)
        return vars(builtins)
    _add_to_path(root, first=False)
    name = f"episweep_code_{fingerprint({str(file): repr(content) for file, content in code.items()})}"
    if name not in _packages:
        _packages[name] = _Package(name, root, set(own), code)
    return _packages[name].builtins


def _add_to_path(root: Path, first: bool) -> None:
    if str(root) not in sys.path:
        sys.path.insert(0 if first else len(sys.path), str(root))


def _belongs_to_a_library(root: Path, name: str) -> bool:
    """A library that is loaded keeps its name. A folder without `__init__.py` yields to one that is not, too."""
    if name in sys.modules:
        spec = getattr(sys.modules[name], "__spec__", None)
    elif (root / f"{name}.py").exists() or (root / name / "__init__.py").exists():
        return name in sys.builtin_module_names
    else:
        spec = PathFinder.find_spec(name)
    places = _places(spec)
    return bool(spec) and not any(_is_in(root, name, place) for place in places) and all(map(is_library, places))


def _imports_rightly(root: Path, name: str, files: Mapping[Path, bytes]) -> bool:
    """Whether an ordinary `import name` gives these very files, now and when a function imports it later."""
    if _ordinary.get(name, files) != files:
        return False
    if name in sys.modules:
        places = _places(getattr(sys.modules[name], "__spec__", None))
        if not places or not all(_is_in(root, name, place) for place in places):
            return False
        # The user's script has imported it at some time, so an edit since the process began may have come too late.
        if name in _ordinary or all(file.stat().st_ctime < started_at() for file in files):
            return True
        say(
            f"'{name}' was saved after this process began, so the task reads it anew, without what your code set in it."
        )
        return False
    if name in _ordinary:
        return True
    found = (place for entry in sys.path for place in _places(PathFinder.find_spec(name, [entry])))
    rivals = [place for place in found if not _is_in(root, name, place)]
    # A library of that name gives way only if the task's folder can come first on the path.
    comes_first = str(root) not in sys.path and not any(PathFinder.find_spec(each, [str(root)]) for each in _ordinary)
    return not rivals or (comes_first and all(map(is_library, rivals)))


def _places(spec: ModuleSpec | None) -> list[str]:
    if spec and spec.submodule_search_locations is not None:
        return list(spec.submodule_search_locations)
    return [spec.origin] if spec and spec.has_location and spec.origin else []


def _is_in(root: Path, name: str, place: str) -> bool:
    return Path(place).resolve() in ((root / name).resolve(), (root / f"{name}.py").resolve())


@cache
def started_at() -> float:
    """When this process began."""
    began = psutil.Process().create_time()
    if sys.platform == "linux":
        # psutil counts from the time of the boot, which Linux rounds to a whole second.
        began += time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time()
    return began


def _drop_stale_bytecode(file: Path) -> None:
    """Python checks its cache by the file's size and whole second, and so misses a quick edit."""
    with suppress(OSError, NotImplementedError):
        if (cached := Path(cache_from_source(str(file)))).stat().st_mtime_ns <= file.stat().st_ctime_ns:
            cached.unlink()


class _Package:
    """This presents one state of a task's folder as a package.

    Inside it, `import prompts` means that package's `prompts`.
    """

    def __init__(self, name: str, root: Path, own: set[str], code: Mapping[Path, bytes]) -> None:
        self.code = code
        self.builtins = vars(builtins) | {"__import__": self._import}
        self._name, self._own = name, own
        self._importlib = ModuleType("importlib")
        vars(self._importlib).update(__getattr__=partial(getattr, importlib), import_module=self._import_module)
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(root)]
        sys.modules[name] = module_from_spec(spec)
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)

    def _inside(self, name: str) -> str:
        return f"{self._name}.{name}" if name.partition(".")[0] in self._own else name

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if level:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(inside := self._inside(name), globals, locals, fromlist)
        if module is importlib:
            return self._importlib
        return module if fromlist or inside == name else sys.modules[self._inside(name.partition(".")[0])]

    def _import_module(self, name: str, package: str | None = None) -> ModuleType:
        return importlib.import_module(self._inside(name), package and self._inside(package))


class _Finder:
    """This lets Python's import system find the modules of a task's package."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in _packages:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    """This runs a file as it was when the task was loaded, and gives it its package's `import`."""

    def get_code(self, fullname: str) -> CodeType:
        content = self._package().code.get(path := Path(os.fsdecode(self.path)))
        return compile(path.read_bytes() if content is None else content, path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._package().builtins
        super().exec_module(module)

    def _package(self) -> _Package:
        return _packages[self.name.partition(".")[0]]
