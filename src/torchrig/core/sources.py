"""Loads a user's files, and notes every source file, library and package that a job used.

Watching the real imports finds what a reading of the source would miss, such as `importlib` calls.
"""

import hashlib
import importlib.metadata
import importlib.util
import inspect
import os
import signal
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from torchrig.core import file_use, locations
from torchrig.core.errors import RigError, nearest
from torchrig.core.file_use import FileUse
from torchrig.core.files import file_digest, read_text

CHANGED_MEANWHILE = "changed while the job ran, so its processes measured different code."
loaded: dict[str, str] = {}  # path to digest
_roots: dict[str, str] = {}  # a loaded path to the folder on sys.path that it was found under
_search_path: set[str] = set()  # as the environment gave it, before any of the user's code ran
_use = FileUse()  # what Python itself has opened
_opened: list[dict[str, Any]] = []  # the summaries of what other watchers have seen
_globbed: set[str] = set()  # folders that `glob` or `os.walk` has listed, which no import does
_modules: set[str] = set()  # that child processes imported
_code: set[str] = set()  # likewise, of torchrig's own files
_listeners: list[Callable[[str, str, str], object]] = []
_SYSTEM = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/local/cuda")
_COMPILERS_CACHES = ("torchinductor", ".triton")
_PROGRAMS = Path(sysconfig.get_path("scripts"))  # of packages, such as torchrun


def watch(listener: Callable[[str, str, str], object] | None = None) -> None:
    """From now on, compile unpackaged files from source and keep the digest of those very bytes.

    Cached bytecode is trusted by size and whole seconds, so it can hide a quick edit.
    `listener` gets each file's path, digest and import root.
    """
    _listeners.extend(filter(None, [listener]))
    _search_path.update(str(as_imported(entry)) for entry in sys.path if entry)
    from_cache = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
        path = as_imported(loader.path)
        if _is_packaged(path.parent):
            return from_cache(loader, fullname)
        source = path.read_bytes()
        _note(path, hashlib.sha256(source).hexdigest(), fullname)
        return compile(source, loader.path, "exec", dont_inherit=True)

    SourceFileLoader.get_code = get_code  # type: ignore[assignment]
    sys.addaudithook(_audit)


def note_script(name: str) -> None:
    """Note the file that Python was started with, which no import loads."""
    if not _is_packaged((path := as_imported(name)).parent) and path.parent != _PROGRAMS:
        _note(path, file_digest(path), None)


def add(path: str, digest: str, root: str) -> None:
    """Count a file that a child process has loaded as loaded by this one."""
    if loaded.setdefault(path, digest) != digest:
        raise RigError(f"{Path(path).name} {CHANGED_MEANWHILE}")
    if root:
        _roots[path] = root


def include(
    *,
    opened: dict[str, Any] | None = None,
    globbed: Iterable[str] = (),
    modules: Iterable[str] = (),
    code: Iterable[str] = (),
) -> None:
    """Add these fields of a child process's `used()` to this process's."""
    if opened:
        _opened[:] = [file_use.joined([*_opened, opened])]
    _globbed.update(globbed)
    _modules.update(modules)
    _code.update(code)


def as_imported(path: str) -> Path:
    """Make a path absolute without resolving links, so that a retargeted link is noticed."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def used(study: Path) -> dict[str, Any]:
    """Return the fields of a rank's result that say what it depended on."""
    for line in read_text(Path("/proc/self/maps")).splitlines():
        path = Path(line.split(maxsplit=5)[-1])
        if ".so" in path.suffixes and path.is_relative_to(study) and str(path) not in loaded:
            _note_library(str(path))  # one that another library is linked against
    return {
        "sources": loaded,
        "roots": _roots,
        "searched": sorted(_search_path & set(_roots.values())),
        "opened": file_use.joined([_use.summary(str(study)), *_opened]),
        "globbed": sorted(_globbed),
        "modules": sorted({*top_level_modules(), *_modules}),
        "code": sorted({*own_code(), *_code}),
    }


def own_code() -> list[str]:
    """The files of torchrig that this process has imported."""
    modules = [
        m for name, m in list(sys.modules.items()) if name.startswith(("torchrig", "__main__"))
    ]
    files = [Path(file).resolve() for m in modules if (file := vars(m).get("__file__"))]
    inside = [file for file in files if file.is_relative_to(locations.PACKAGE)]
    return sorted({file.relative_to(locations.PACKAGE).as_posix() for file in inside})


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event == "open" and isinstance(args[0], str | bytes | os.PathLike):
        _use.note_open(str(Path(os.fsdecode(args[0])).absolute()), args[2])
    elif event == "os.scandir" and not isinstance(args[0], int):
        _globbed.add(str(as_imported(os.fsdecode(args[0] or "."))))
    elif event == "import" and args[1]:  # only an extension module comes with its file
        _note_library(args[1], args[0])
    elif event == "ctypes.dlopen" and args[0]:
        _note_library(os.fsdecode(args[0]))


def _note_library(name: str, module: str | None = None) -> None:
    path = as_imported(name)
    if not path.is_file() or _is_packaged(path.parent) or any(map(path.is_relative_to, _SYSTEM)):
        return
    if not any(part.startswith(_COMPILERS_CACHES) for part in path.parts):
        _note(path, file_digest(path), module)


def _note(path: Path, digest: str, module: str | None) -> None:
    loaded[str(path)] = digest
    if module and not module.startswith("_torchrig_"):
        depth = module.count(".") + (path.stem == "__init__")
        if depth < len(path.parents):
            _roots[str(path)] = str(path.parents[depth])
    for listener in _listeners:
        listener(str(path), digest, _roots.get(str(path), ""))


@cache
def _is_packaged(folder: Path) -> bool:
    """Say whether a folder is in an installed package or torchrig, which are tracked already."""
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    packaged = [Path(name).resolve() for name in folders] + [locations.PACKAGE]
    real = folder.resolve()
    return not real.is_relative_to(locations.EXPERIMENTS) and any(
        map(real.is_relative_to, packaged)
    )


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
            with exit_as_error(f"Importing {path.name}"):
                spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@contextmanager
def exit_as_error(what: str) -> Iterator[None]:
    """A script that exits, as argparse does on a missing argument, must not end torchrig too."""
    try:
        yield
    except SystemExit as stop:
        if stop.code == 128 + signal.SIGTERM:  # the worker's own handler of that signal
            raise
        raise RigError(
            f"{what} called sys.exit({stop.code!r}). It gets no command-line arguments, so give "
            "argparse's options defaults, or take them as a function's parameters."
        ) from None


def call_with(name: str, function: Callable[..., Any], args: dict[str, Any]) -> Any:
    """Call a function with a config's keyword arguments. Errors call the function `name`."""
    try:
        inspect.signature(function).bind(**args)
    except TypeError as error:
        raise RigError(f"{name}: {error}.") from None
    with exit_as_error(name):
        return function(**args)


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


def build_of(package: str) -> str | None:
    """Hash a package's RECORD file, to tell two builds of one version apart."""
    try:
        lines = (importlib.metadata.distribution(package).read_text("RECORD") or "").splitlines()
    except importlib.metadata.PackageNotFoundError:
        return None
    # Scripts and the installer's own notes differ with where and how it was installed.
    files = [line for line in lines if "sha256=" in line and not line.startswith("..")]
    kept = sorted(line for line in files if ".dist-info/" not in line and ".pyc," not in line)
    return hashlib.sha256("\n".join(kept).encode()).hexdigest()[:12]
