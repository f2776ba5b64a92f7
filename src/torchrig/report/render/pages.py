"""A document as one self-contained HTML page, or as Markdown."""

import base64
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from urllib.parse import quote

import jinja2

from torchrig.core.errors import counted
from torchrig.core.files import write_atomic
from torchrig.core.formatting import text_table
from torchrig.report.document import Document
from torchrig.report.figures import plots

MOST_ROWS = 1500  # of one table on the page
LONG_TABLE = 12  # rows, past which a table starts folded and can be filtered
OPEN_PLOTS = 4  # of a section; the rest start folded


def pictures(document: Document, kind: str = "png") -> dict[str, bytes]:
    """Renders every plot. One that fails is removed from its section, which then says why."""
    drawn = {}
    for section in document.all_sections:
        for plot in section.plots:
            with section.surviving(plot.name):
                drawn[plot.name] = plots.render(plot, kind)
            if plot.name not in drawn:
                section.items.remove(plot)
    return drawn


def write_html(document: Document, file: Path) -> None:
    """Draw a document's figures, and write it as one page that needs no other file."""
    write_atomic(file, html(document, pictures(document)))


def html(document: Document, drawn: Mapping[str, bytes]) -> str:
    """Renders the page, with the pictures in `drawn` embedded in it."""
    encoded = {name: base64.b64encode(data).decode() for name, data in drawn.items()}
    page = environment(None).get_template("page.html.j2")
    script = environment(None).get_template("page.js.j2").render()
    return page.render(
        document=document,
        pictures=encoded,
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        most_rows=MOST_ROWS,
        long_table=LONG_TABLE,
        open_plots=OPEN_PLOTS,
        url=quote,
        counted=counted,
    )


def markdown(document: Document) -> str:
    return environment(markdown_text).get_template("page.md.j2").render(document=document)


def terminal(document: Document, *, every_table: bool) -> Iterator[str]:
    """Yields the lines of a document's lead, warnings and tables, as plain text."""
    yield from document.lead
    yield from (f"Warning: {text}" for text in document.warnings)
    for table in document.tables:
        if table.shown or every_table:
            yield f"\n{table.title}"
            yield from text_table(table.columns, table.rows, table.labels)


def markdown_text(text: str) -> str:
    """Escapes text for Markdown. An underscore inside a word is harmless, and is left alone."""

    def add_backslashes(match: re.Match[str]) -> str:
        return "".join(f"\\{character}" for character in match[0])

    line = " ".join(text.split())
    line = re.sub(r"[\\`*\[\]|#$~!]|(?<!\w)_+|_+(?!\w)", add_backslashes, line)
    return line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


@cache
def environment(escape: Callable[[str], str] | None) -> jinja2.Environment:
    """Returns a Jinja environment that escapes each value with `escape`, or else as HTML."""

    def finalize(value: object) -> object:
        is_marked_safe = hasattr(value, "__html__")
        return value if escape is None or is_marked_safe else escape(str(value))

    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=escape is None,
        finalize=finalize,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
