"""The parts of a report, before it is rendered as HTML, Markdown or LaTeX.

All text here is unescaped. *The page* is the report in HTML or Markdown, and *the paper* is the
files for LaTeX.
"""

import itertools
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torchrig.core.locations import PACKAGE
from torchrig.report.style import SeriesStyle


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    labels: int = 1  # leading columns that name a row; the rest are numbers
    shown: bool = False  # if not, the page folds it away
    # For the CSV file: by column index, each line's unrounded value and bounds, or None.
    numbers: dict[int, list[Mapping[str, Any] | None]] = field(default_factory=dict)
    bold: frozenset[tuple[int, int]] = frozenset()  # (line, column)
    name: str = ""  # what its files in paper/tables/ are named after
    wide: bool = True  # in a paper, it spans both columns
    groups: list[str] = field(default_factory=list)  # each column's group, as an upper header
    page_title: str = ""  # the page's title, if it differs from `title` by leaving out the hardware

    @property
    def spans(self) -> list[tuple[str, int]]:
        """The upper header row, as each group's name and its number of columns.

        It is empty without groups.
        """
        if not any(self.groups):
            return []
        return [(group, len(list(same))) for group, same in itertools.groupby(self.groups)]

    @property
    def headings(self) -> list[str]:
        """The lower header row, which is each column's name without its group's."""
        groups = self.groups or [""] * len(self.columns)
        return [
            column.removeprefix(f"{group}, ") if group else column
            for column, group in zip(self.columns, groups, strict=True)
        ]


@dataclass(frozen=True)
class Plot:
    name: str
    caption: str  # the finding; the hardware is added to it
    draw: Callable[[Any], None]  # on matplotlib axes
    height_in: float = 2.3
    title: str = ""  # what it shows, and of which model
    styles: SeriesStyle | None = None
    wide: bool = False
    page_caption: str = ""  # the page's caption, if it differs by leaving out the hardware
    names_subject: bool = False  # the title says what was measured, so no model's name is added
    # The kinds of warning that its rows have, such as `busy`. They are drawn in the figure itself,
    # since an author may replace the caption. None means that the plot's own rows are not known.
    doubts: list[str] | None = None


@dataclass(frozen=True)
class Code:
    title: str
    text: str


Item = str | Table | Plot | Code  # a str is a sentence, and a section's first is its headline


def with_model_in_title(model: str, plot: Plot) -> Plot:
    if plot.names_subject or model in plot.title:
        return plot
    return replace(plot, title=f"{plot.title}: {model}")


def label_with_model(model: str, items: Iterable[Item]) -> Iterator[Item]:
    """Makes each item name its model, for a job that has several."""
    for item in items:
        if isinstance(item, Plot):
            yield with_model_in_title(model, replace(item, name=f"{item.name}-{model}"))
        elif isinstance(item, str):
            yield item if model in item else f"{model}: {item}"
        else:
            yield replace(item, title=f"{model}: {item.title}")


@dataclass
class Section:
    """One entry's part of the report: its messages, and its sentences, plots and tables."""

    name: str
    status: str = ""
    where: str = ""
    problems: list[str] = field(default_factory=list)  # why it failed, crashed or was skipped
    alarms: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    omitted: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)  # relative to the results folder
    items: list[Item] = field(default_factory=list)
    not_drawn: list[str] = field(default_factory=list)  # errors in drawing its items
    alarms_at_top: list[str] = field(default_factory=list)  # those that `Document.warnings` quotes

    @contextmanager
    def surviving(self, what: str) -> Iterator[None]:
        """Notes any error in drawing `what`, so that the rest of the report is still written."""
        try:
            yield
        except Exception as error:
            stack = traceback.extract_tb(error.__traceback__)
            our_frames = [frame for frame in stack if Path(frame.filename).is_relative_to(PACKAGE)]
            frame = our_frames[-1]
            cause = f"{type(error).__name__}: {error}"
            cause += f" ({Path(frame.filename).name}, line {frame.lineno})"
            self.not_drawn.append(f"Could not draw {what}: {cause}. The numbers are unaffected.")

    @property
    def bullets(self) -> list[str]:
        """The section's sentences, without those that a caption already has."""
        captions = " ".join(plot.caption for plot in self.plots)
        bullets = []
        for text in self.sentences:
            # An opening such as "With batch=8: " is worded otherwise in a caption, so it is taken
            # off for the search and put back afterwards.
            scope = re.match(r"(?:(?:With|On|In) [^:]*: )*", text)[0]  # type: ignore[index]
            sentences = re.split(r"(?<=\.) ", text.removeprefix(scope))
            unsaid = [sentence for sentence in sentences if sentence not in captions]
            if unsaid:
                bullets.append(scope + " ".join(unsaid))
        return bullets

    @property
    def sentences(self) -> list[str]:
        return [item for item in self.items if isinstance(item, str)]

    @property
    def plots(self) -> list[Plot]:
        return [item for item in self.items if isinstance(item, Plot)]

    @property
    def tables(self) -> list[Table]:
        return [item for item in self.items if isinstance(item, Table)]

    @property
    def code(self) -> list[Code]:
        return [item for item in self.items if isinstance(item, Code)]


@dataclass(frozen=True)
class Comparison:
    """Each command against the baseline, across entries."""

    sentences: list[str]  # one for each command
    table: Table


@dataclass(frozen=True)
class Document:
    title: str
    lead: list[str]  # where and how it ran
    sections: list[Section]
    tables: list[Table] = field(default_factory=list)  # of the whole study
    problems: list[str] = field(default_factory=list)  # mistakes that fail the run
    warnings: list[str] = field(default_factory=list)  # that a reader must see first
    comparison: Comparison | None = None
    claims: Table | None = None
    authored: Section = field(default_factory=lambda: Section("figures and tables"))
    hardware: str = ""  # named in `lead`, and therefore left out of the page's captions
    # Those of `warnings` that are about the config's `names`.
    name_warnings: list[str] = field(default_factory=list)

    @property
    def all_sections(self) -> list[Section]:
        return [self.authored, *self.sections]

    @property
    def not_drawn(self) -> list[str]:
        return [
            f"{section.name}: {text}" for section in self.all_sections for text in section.not_drawn
        ]
