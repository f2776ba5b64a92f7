"""Lists torchrig's own files, which every archive holds in its folder code/."""

from pathlib import Path

from torchrig.core import locations
from torchrig.report import views
from torchrig.report.results.archive_zip import files_of
from torchrig.report.results.records import Results

_SOURCE_SUFFIXES = (".py", ".j2", ".smk", ".json", ".txt", ".typed")
_SOURCE_NAMES = ("Dockerfile", "config.yaml")


def files_to_archive(results: Results) -> dict[str, Path]:
    """Return the files by their names in the archive, laid out as in a checkout."""
    # In a checkout, the user's own files lie in experiments/ too. Ours are those that the report
    # has a view for, and those that a record uses by name.
    used = {record.get("uses") for record in results.records.values()}
    our_experiments = {f"experiments/{name}.py" for name in {*views.VIEWS, *used}}

    files = {}
    for name, path in _checkout_files().items():
        if name.startswith("experiments/") and name not in our_experiments:
            continue
        is_at_top = "/" not in name
        if is_at_top or path.suffix in _SOURCE_SUFFIXES or path.name in _SOURCE_NAMES:
            files[f"code/{name}"] = path
    return files


def _checkout_files() -> dict[str, Path]:
    """Return torchrig's files by their paths in a checkout, even if it is installed."""
    package = {f"src/torchrig/{name}": path for name, path in files_of(locations.PACKAGE).items()}
    files = {name: path for name, path in package.items() if "/bundle/" not in name}
    for part in locations.BUNDLED:
        source = locations.BUNDLE / part
        if source.is_dir():
            files |= {f"{part}/{name}": path for name, path in files_of(source).items()}
        else:
            files[part] = source
    return files
