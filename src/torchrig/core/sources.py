"""Loads a user's files, and notes every source file, library and package that a job used.

Watching the real imports finds what a reading of the source would miss, such as `importlib` calls.
A file is "packaged" if it belongs to Python, to an installed package or to torchrig. Those are
tracked in other ways, so only the other files get a digest here.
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

# What this process has used so far.
loaded: dict[str, str] = {}  # each loaded file's digest, by its path
_roots: dict[str, str] = {}  # the folder on sys.path under which each loaded file was found
_search_path: set[str] = set()  # as the environment gave it, before any of the user's code ran
_python_file_use = FileUse()  # what Python itself has opened
_globbed: set[str] = set()  # folders that `glob` or `os.walk` has listed, which no import does
_listeners: list[Callable[[str, str, str], object]] = []  # see `watch`

# What its child processes have used.
_child_file_use: list[dict[str, Any]] = []  # their joined summary, once there is one
_child_modules: set[str] = set()
_child_code: set[str] = set()  # torchrig's own files

_SYSTEM_LIBRARY_FOLDERS = (
    "/lib",
    "/lib64",
    "/usr/lib",
    "/usr/lib64",
    "/usr/local/lib",
    "/usr/local/cuda",
)
_COMPILERS_CACHES = ("torchinductor", ".triton")
_PACKAGE_PROGRAMS = Path(sysconfig.get_path("scripts"))  # such as torchrun


def watch(listener: Callable[[str, str, str], object] | None = None) -> None:
    """From now on, compile unpackaged files from source and keep the digest of those very bytes.

    Cached bytecode is trusted by size and whole seconds, so it can hide a quick edit.
    `listener` gets each file's path, digest and import root.
    """
    if listener:
        _listeners.append(listener)
    _search_path.update(str(as_imported(entry)) for entry in sys.path if entry)
    original_get_code = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
        path = as_imported(loader.path)
        if _is_packaged(path.parent):
            return original_get_code(loader, fullname)
        source = path.read_bytes()
        _note_loaded(path, hashlib.sha256(source).hexdigest(), fullname)
        return compile(source, loader.path, "exec", dont_inherit=True)

    SourceFileLoader.get_code = get_code  # type: ignore[assignment]
    sys.addaudithook(_on_audit_event)


def note_script(name: str) -> None:
    """Note the file that Python was started with, which no import loads."""
    path = as_imported(name)
    if not _is_packaged(path.parent) and path.parent != _PACKAGE_PROGRAMS:
        _note_loaded(path, file_digest(path), module=None)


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
        _child_file_use[:] = [file_use.joined([*_child_file_use, opened])]
    _globbed.update(globbed)
    _child_modules.update(modules)
    _child_code.update(code)


def as_imported(path: str) -> Path:
    """Make a path absolute without resolving links, so that a retargeted link is noticed."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def used(study: Path) -> dict[str, Any]:
    """Return the fields of a rank's result that say what it depended on."""
    _note_linked_libraries(study)
    return {
        "sources": loaded,
        "roots": _roots,
        # The import roots that the environment had put on sys.path, and not the user's code.
        "searched": sorted(_search_path & set(_roots.values())),
        "opened": file_use.joined([_python_file_use.summary(str(study)), *_child_file_use]),
        "globbed": sorted(_globbed),
        "modules": sorted({*top_level_modules(), *_child_modules}),
        "code": sorted({*own_code(), *_child_code}),
    }


def own_code() -> list[str]:
    """The files of torchrig that this process has imported."""
    names = set()
    for module_name, module in list(sys.modules.items()):
        if not module_name.startswith(("torchrig", "__main__")):
            continue
        file = vars(module).get("__file__")
        if not file:
            continue
        path = Path(file).resolve()
        if path.is_relative_to(locations.PACKAGE):
            names.add(path.relative_to(locations.PACKAGE).as_posix())
    return sorted(names)


def _on_audit_event(event: str, args: tuple[Any, ...]) -> None:
    """Note the files, folders and libraries that Python's audit events say are being used."""
    if event == "open":
        file, _, flags = args
        if isinstance(file, str | bytes | os.PathLike):  # and not a file descriptor
            _python_file_use.note_open(str(Path(os.fsdecode(file)).absolute()), flags)
    elif event == "os.scandir":
        folder = args[0]
        if not isinstance(folder, int):  # an int is a file descriptor
            _globbed.add(str(as_imported(os.fsdecode(folder or "."))))
    elif event == "import":
        module, file = args[:2]
        if file:  # only an extension module comes with its file
            _note_library(file, module)
    elif event == "ctypes.dlopen" and args[0]:
        _note_library(os.fsdecode(args[0]))


def _note_linked_libraries(study: Path) -> None:
    """Note the study's libraries that were loaded only because another is linked against them."""
    for line in read_text(Path("/proc/self/maps")).splitlines():
        path = Path(line.split(maxsplit=5)[-1])  # the sixth and last field is the mapped file
        if ".so" in path.suffixes and path.is_relative_to(study) and str(path) not in loaded:
            _note_library(str(path))


def _note_library(name: str, module: str | None = None) -> None:
    """Note a shared library, if it is the user's own."""
    path = as_imported(name)
    if not path.is_file() or _is_packaged(path.parent):
        return
    is_system_library = any(path.is_relative_to(folder) for folder in _SYSTEM_LIBRARY_FOLDERS)
    is_generated = any(part.startswith(_COMPILERS_CACHES) for part in path.parts)
    if not is_system_library and not is_generated:
        _note_loaded(path, file_digest(path), module)


def _note_loaded(path: Path, digest: str, module: str | None) -> None:
    """Keep a file's digest, and the folder on sys.path under which `module` was found."""
    loaded[str(path)] = digest
    if module and not module.startswith("_torchrig_"):  # `load_file` does not search sys.path
        depth = module.count(".")  # the folders between the root and the file
        if path.stem == "__init__":
            depth += 1
        if depth < len(path.parents):
            _roots[str(path)] = str(path.parents[depth])
    for listener in _listeners:
        listener(str(path), digest, _roots.get(str(path), ""))


@cache
def _is_packaged(folder: Path) -> bool:
    """Say whether a folder is in an installed package or torchrig, which are tracked already."""
    real_folder = folder.resolve()
    if real_folder.is_relative_to(locations.EXPERIMENTS):  # in a wheel, they lie within torchrig
        return False
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    roots = [Path(name).resolve() for name in installed] + [locations.PACKAGE]
    return any(real_folder.is_relative_to(root) for root in roots)


def load_file(path: Path) -> ModuleType:
    """Import a file by path. Its siblings become importable, as they are for a script."""
    path = path.resolve()
    if not path.is_file():
        raise RigError(f"There is no file {path}.")
    # The hash keeps two files of one name apart.
    name = f"_torchrig_{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:6]}"
    if name in sys.modules:
        return sys.modules[name]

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
    """Turn a `sys.exit` in the user's code into an error that blames `what`.

    A script that exits, as argparse does on a missing argument, must not end torchrig too.
    """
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
    module = load_file(path)
    function = getattr(module, name, None)
    if not callable(function):
        functions = [key for key, value in vars(module).items() if callable(value)]
        raise RigError(f"{path.name} has no function {name!r}. {nearest(name, functions)}")
    return function


def top_level_modules() -> list[str]:
    return sorted({name.partition(".")[0] for name in list(sys.modules)})


def package_versions(modules: Iterable[str]) -> dict[str, str]:
    """The distributions behind `modules`, and the GPU libraries that torch loads by itself."""
    wanted = {*modules, "nvidia", "triton"} - {"torchrig"} - sys.stdlib_module_names
    versions: dict[str, str] = {}
    for package in importlib.metadata.distributions():
        if _provided_modules(package) & wanted:
            versions.setdefault(package.name, package.version)
    return dict(sorted(versions.items()))


def _provided_modules(package: importlib.metadata.Distribution) -> set[str]:
    """Return the top-level modules that a package installs.

    Splitting the lines of its RECORD file is ten times faster than `packages_distributions()`.
    """
    modules = set((package.read_text("top_level.txt") or "").split())
    for line in (package.read_text("RECORD") or "").splitlines():
        file = line.partition(",")[0]
        first_part = file.partition("/")[0]
        modules.add(first_part.partition(".")[0])
    return modules


def build_of(package: str) -> str | None:
    """Hash a package's RECORD file, to tell two builds of one version apart."""
    try:
        record = importlib.metadata.distribution(package).read_text("RECORD") or ""
    except importlib.metadata.PackageNotFoundError:
        return None

    lines = []
    for line in record.splitlines():
        # Scripts, bytecode and the installer's notes differ with where and how it was installed.
        varies = line.startswith("..") or ".pyc," in line or ".dist-info/" in line
        if "sha256=" in line and not varies:
            lines.append(line)
    return hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()[:12]
