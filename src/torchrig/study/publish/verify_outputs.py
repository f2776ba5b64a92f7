"""Checks that an archive's report, paper files and metadata follow from its records.

They are drawn again by this torchrig, and never by the archive's code. Another release or another
matplotlib draws other bytes, so less can be checked then. `CheckResult.unchecked` lists the rest.
"""

import base64
import re
import tempfile
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from torchrig.core import locations
from torchrig.core.errors import RigError
from torchrig.report import paper
from torchrig.report.build import write_report
from torchrig.report.file_sets import LISTING
from torchrig.report.results import archive_zip
from torchrig.report.results.records import Results
from torchrig.report.tables import row_tables
from torchrig.study.publish import metadata

_PICTURE = re.compile(rb'src="data:image/png;base64,([^"]*)"')


@dataclass
class CheckResult:
    problems: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)


def libraries() -> dict[str, str]:
    """Return the versions of the libraries that a figure's bytes depend on."""
    from matplotlib import ft2font

    versions = {name: version(name) for name in ("matplotlib", "pillow", "fonttools")}
    return versions | {"freetype": ft2font.__freetype_version__, "zlib": zlib.ZLIB_RUNTIME_VERSION}


def is_of_this_release(folder: Path) -> bool:
    """Say whether an archive has our code. Version numbers would not tell two commits apart."""

    def code(package: Path) -> dict[str, bytes]:
        return {name: file.read_bytes() for name, file in locations.code_files(package).items()}

    return code(folder / "code/src/torchrig") == code(locations.PACKAGE)


def check(
    results: Results, manifest: dict[str, Any], about: metadata.Citation, *, same_release: bool
) -> CheckResult:
    folder = results.folder.parent
    held = {name: path.read_bytes() for name, path in _generated(results).items()}
    findings = CheckResult(_mismatched_figures(held))
    if not same_release:
        _check_tables(results, manifest, held, findings)
        return findings
    expected = _redrawn(results)
    if others := _other_libraries(manifest):
        findings.unchecked.append(
            f"what its figures show, since they were drawn with {others}. Their names, titles and"
            " captions were checked"
        )
        held, expected = _without_pictures(held), _without_pictures(expected)
    findings.problems += _differences(held, expected, "results/")
    described = _described(folder, results, about, manifest)
    files = {name: (folder / name).read_bytes() for name in described if (folder / name).is_file()}
    findings.problems += _differences(files, described, "")
    return findings


def _generated(results: Results) -> dict[str, Path]:
    """List everything under results/, except the records and their artifacts."""
    measured = {
        f"{key}/{name}"
        for key, found in results.records.items()
        for name in ("record.json", *found["artifacts"])
    }
    return {
        n: path for n, path in archive_zip.files_of(results.folder).items() if n not in measured
    }


def _redrawn(results: Results) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory(prefix="torchrig-redraw-") as scratch:
        write_report(results, Path(scratch))
        with suppress(RigError):  # a claim or a figure picks no row, which the report now says
            paper.write_paper(results, Path(scratch, "paper"))
        files = archive_zip.files_of(Path(scratch)).items()
        return {name: path.read_bytes() for name, path in files if path.name != LISTING}


def _described(
    folder: Path, results: Results, about: metadata.Citation, manifest: dict[str, Any]
) -> dict[str, bytes]:
    day, files = metadata.day_of(results), archive_zip.files_of(folder)
    listed = [name for name in files if name not in (archive_zip.SUMS, metadata.CRATE)]
    crate = metadata.crate(
        about, results, day, {name: files[name].stat().st_size for name in listed}
    )
    texts = metadata.citation_files(about, results, day, manifest) | {metadata.CRATE: crate}
    return {name: text.encode() for name, text in texts.items()}


def _other_libraries(manifest: dict[str, Any]) -> str:
    theirs = manifest.get("drawn_with", {})
    return ", ".join(
        f"{name} {theirs.get(name, 'of an unknown version')} (here {own})"
        for name, own in libraries().items()
        if theirs.get(name) != own
    )


def _without_pictures(files: dict[str, bytes]) -> dict[str, bytes]:
    return {
        name: b"" if name.endswith((".png", ".pdf")) else _PICTURE.sub(b"", data)
        for name, data in files.items()
    }


def _differences(held: dict[str, bytes], expected: dict[str, bytes], prefix: str) -> list[str]:
    names = [name for name in sorted(held | expected) if held.get(name) != expected.get(name)]
    return [f"Does not follow from the records: {prefix}{name}" for name in names]


def _mismatched_figures(held: dict[str, bytes]) -> list[str]:
    """Check that report.html embeds the files that report.md links, as every release does."""
    names = re.findall(rb"(?m)^!\[.*\]\((figures/[\w-]+\.png)\)$", held.get("report.md", b""))
    files = [base64.b64encode(held.get(name.decode(), b"")) for name in names]
    is_listed = {name.decode() for name in names} == {n for n in held if n.startswith("figures/")}
    if is_listed and files == _PICTURE.findall(held.get("report.html", b"")):
        return []
    return ["The figures in results/report.html are not those in results/figures/."]


def _check_tables(
    results: Results, manifest: dict[str, Any], held: dict[str, bytes], findings: CheckResult
) -> None:
    """Check another release's archive, of which only the tables can be redrawn."""
    expected, layout = (
        {"summary.csv": row_tables.summary_csv(results)},
        manifest.get("table_layout"),
    )
    unchecked = ["the text of report.html and report.md", "what its figures show", "their captions"]
    unchecked += ["paper/setup.tex and appendix.tex", "README.md and the citation files"]
    if paper.can_redraw(results, layout):
        expected |= {
            f"paper/{name}": text for name, text in paper.number_files(results, layout).items()
        }
        names = [name for name in held if name in expected or name.startswith("paper/tables/")]
    else:
        unchecked.append("paper/tables/ and numbers.tex")
        names = [name for name in held if name in expected]
    wanted = {name: text.encode() for name, text in expected.items()}
    for name in names:
        # Earlier releases had no LaTeX for letters such as the Greek ones.
        if name in wanted and b"{[}U+" in held[name] and held[name] != wanted[name]:
            unchecked.append(name)
            wanted[name] = held[name]
    findings.problems += _differences({name: held[name] for name in names}, wanted, "results/")
    findings.unchecked.append(f"{'; '.join(unchecked)}. Another release of torchrig wrote them")
