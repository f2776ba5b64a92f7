"""Loads a user's files, and notes every source file and package that a job used.

Watching the real imports finds what a reading of the source would miss, such as `importlib` calls.
"""

import hashlib
import importlib.metadata
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from torchrig import locations
from torchrig.errors import RigError, nearest

loaded: dict[str, str] = {}  # path to digest


def watch() -> None:
    """From now on, compile unpackaged files from source and keep the digest of those very bytes.

    Cached bytecode is trusted by size and whole seconds, so it can hide a quick edit.
    """
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    packaged = [Path(folder).resolve() for folder in folders] + [locations.PACKAGE]
    from_cache = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
        path = Path(loader.path).resolve()
        built_in = path.is_relative_to(locations.EXPERIMENTS)
        if not built_in and any(path.is_relative_to(folder) for folder in packaged):
            return from_cache(loader, fullname)
        source = path.read_bytes()
        loaded[str(path)] = hashlib.sha256(source).hexdigest()
        return compile(source, loader.path, "exec", dont_inherit=True)

    SourceFileLoader.get_code = get_code  # type: ignore[assignment]


def load_file(path: Path) -> ModuleType:
    """Import a file by path. Its siblings become importable, as they are for a script."""
    path = path.resolve()
    if not path.is_file():
        raise RigError(f"There is no file {path}.")
    name = f"_torchrig_{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:6]}"
    if name not in sys.modules:
        if not path.is_relative_to(locations.EXPERIMENTS) and str(path.parent) not in sys.path:
            sys.path.insert(0, str(path.parent))
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def load_function(path: Path, name: str) -> Callable[..., Any]:
    file = load_file(path)
    if not callable(function := getattr(file, name, None)):
        functions = [key for key, value in vars(file).items() if callable(value)]
        raise RigError(f"{path.name} has no function {name!r}. {nearest(name, functions)}")
    return function


def top_level_modules() -> list[str]:
    return sorted({name.partition(".")[0] for name in list(sys.modules)})


def package_versions(modules: Iterable[str]) -> dict[str, str]:
    """The distributions behind `modules`, and the GPU libraries that torch loads by itself."""
    wanted = {*modules, "nvidia", "triton"} - {"torchrig"} - sys.stdlib_module_names
    found: dict[str, str] = {}
    for package in importlib.metadata.distributions():
        # Splitting RECORD's lines is ten times faster than packages_distributions().
        lines = (package.read_text("RECORD") or "").splitlines()
        provided = {line.partition(",")[0].partition("/")[0].partition(".")[0] for line in lines}
        provided |= set((package.read_text("top_level.txt") or "").split())
        if provided & wanted:
            found.setdefault(package.name, package.version)
    return dict(sorted(found.items()))
