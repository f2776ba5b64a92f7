"""Where torchrig's own files are, in a checkout or in an installed wheel."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
BUNDLE = PACKAGE / "bundle" if (PACKAGE / "bundle").is_dir() else PACKAGE.parents[1]
DOCKER = BUNDLE / "docker"
EXPERIMENTS = BUNDLE / "experiments"
WORKFLOW = BUNDLE / "workflow"
# What a wheel carries in BUNDLE: with the package, enough to build torchrig again.
BUNDLED = (
    *("LICENSE", "README.md", "Snakefile", "pyproject.toml"),
    *("config", "docker", "experiments", "requirements", "workflow"),
)

# Everything here is part of every result's fingerprint. Nothing else in the package is.
WORKER_SIDE = (
    *("__init__.py", "experiment.py", "params.py", "self_test.py", "strategies.py", "testing.py"),
    *("accuracy", "checks", "convergence", "core", "forecasting", "hardware", "inference"),
    *("models", "parallel", "profiling", "roofline", "sandbox", "script", "timing"),
    *("kernels", "torch_internals", "tuning", "worker"),
)
# The code that decides what a report holds.
REPORT_SIDE = (
    *("__init__.py", "curves/", "report/", "results/", "traces/", "study/publish/metadata.py"),
    "study/publish/not_held.py",
    *("core/bus_bandwidth.py", "core/flop_rules.py", "core/formatting.py", "core/metrics.py"),
    *("core/record.py", "hardware/datasheets.py"),
)


def builtin_experiments() -> dict[str, Path]:
    """Find the files in experiments/ that define `run`. The others are helpers."""
    files = sorted(EXPERIMENTS.glob("*.py"))
    return {file.stem: file for file in files if b"\ndef run(" in file.read_bytes()}


EXPERIMENT_NAMES = tuple(builtin_experiments())


def worker_files() -> list[Path]:
    parts = [PACKAGE / name for name in WORKER_SIDE]
    return sorted(file for part in parts for file in ([*part.rglob("*.py")] or [part]))


def report_files(package: Path = PACKAGE) -> dict[str, Path]:
    """The files of REPORT_SIDE by name, in this package or in an archive's copy of it."""
    files = sorted(file for file in package.rglob("*") if file.suffix in (".py", ".j2"))
    named = {file.relative_to(package).as_posix(): file for file in files}
    return {name: file for name, file in named.items() if name.startswith(REPORT_SIDE)}


def shorten(path: Path, root: Path) -> str:
    """A name for `path` that holds no user name and survives moving the study."""
    for base, prefix in ((root, ""), (Path.home(), "~/")):
        if path.is_relative_to(base):
            return prefix + path.relative_to(base).as_posix()
    return str(path)


def expand(name: str, root: Path) -> Path:
    """Resolve a path from a config or a record. This is the inverse of `shorten`."""
    return unresolved(name, root).resolve()


def unresolved(name: str, root: Path) -> Path:
    """Like `expand`, but a link keeps its own name, as a file does that a job has found by one."""
    return root / Path(name).expanduser()
