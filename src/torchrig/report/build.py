"""Writes report.html, report.md, summary.csv and figures/."""

import shutil
from pathlib import Path

from torchrig.core import own_outputs
from torchrig.core.errors import RigError
from torchrig.core.files import write_atomic
from torchrig.report import paper, sections
from torchrig.report.document import Document
from torchrig.report.file_sets import write_set
from torchrig.report.render import pages
from torchrig.report.results.records import NOTE, Results
from torchrig.report.tables import row_tables


def write_report(results: Results, out: Path) -> Document:
    own_outputs.require_no_other_report(out)
    document = sections.document(results)
    pictures = pages.pictures(document)
    write_set(out / "figures", {f"{name}.png": data for name, data in pictures.items()})
    write_atomic(out / "summary.csv", row_tables.summary_csv(results))
    write_atomic(out / "report.md", pages.markdown(document))
    write_atomic(out / "report.html", pages.html(document, pictures))
    return document


def redraw(results: Results, out: Path) -> Document:
    """Writes the report and the paper files to `out`.

    The records are copied too, since the report links to their logs and traces.
    """
    if out.resolve() != results.folder.resolve():
        if out.exists() and any(out.iterdir()):
            raise RigError(f"{out} is not empty. Name a new folder.")
        for key in results.records:
            shutil.copytree(results.folder / key, out / key, dirs_exist_ok=True)
    # The note says which inputs the study drew its report from, which is untrue of a redrawn one.
    (out / NOTE).unlink(missing_ok=True)
    document = write_report(results, out)
    paper.write_paper(results, out / "paper")
    return document
