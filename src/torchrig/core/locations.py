"""Where torchrig's own files are, in a checkout or in an installed wheel."""

from importlib import import_module
from pathlib import Path
from types import ModuleType

PACKAGE = Path(__file__).resolve().parents[1]
# The folder that holds experiments/ and workflow/: bundle/ in a wheel, or the top of a checkout.
BUNDLE = PACKAGE / "bundle" if (PACKAGE / "bundle").is_dir() else PACKAGE.parents[1]
DOCKER = BUNDLE / "docker"
EXPERIMENTS = BUNDLE / "experiments"
WORKFLOW = BUNDLE / "workflow"
# What a wheel carries in BUNDLE: with the package, enough to build torchrig again.
BUNDLED = (
    "LICENSE",
    "README.md",
    "Snakefile",
    "pyproject.toml",
    "config",
    "docker",
    "experiments",
    "requirements",
    "workflow",
)


def builtin_experiments() -> dict[str, Path]:
    """Find the files in experiments/ that define `run`. The others are helpers."""
    files = sorted(EXPERIMENTS.glob("*.py"))
    return {file.stem: file for file in files if b"\ndef run(" in file.read_bytes()}


EXPERIMENT_NAMES = tuple(builtin_experiments())


def import_from_features(pattern: str) -> list[ModuleType]:
    """Import the files that match `pattern`, such as `views/*.py`, in every feature's folder."""
    modules = []
    for file in sorted(PACKAGE.glob(f"features/*/{pattern}")):
        parts = file.relative_to(PACKAGE).with_suffix("").parts
        if not file.name.startswith((".", "_")):
            modules.append(import_module(".".join(["torchrig", *parts])))
    return modules


def code_files(package: Path | None = None) -> dict[str, Path]:
    """Return torchrig's modules and templates by name, or those of an archive's `package`."""
    package = package or PACKAGE
    files = {}
    for file in sorted(package.rglob("*")):
        name = file.relative_to(package).as_posix()
        is_code = file.suffix in (".py", ".j2") and not file.name.startswith(".")
        if is_code and not name.startswith("bundle/"):
            files[name] = file
    return files


def shorten(path: Path, root: Path) -> str:
    """Return a name for `path` that holds no user name, and survives moving the study at `root`."""
    if path.is_relative_to(root):
        return path.relative_to(root).as_posix()
    if path.is_relative_to(Path.home()):
        return "~/" + path.relative_to(Path.home()).as_posix()
    return str(path)


def expand(name: str, root: Path) -> Path:
    """Resolve a path from a config or a record. This is the inverse of `shorten`."""
    return unresolved(name, root).resolve()


def unresolved(name: str, root: Path) -> Path:
    """Like `expand`, but links are not followed, so the path is the one that a job would open."""
    return root / Path(name).expanduser()
