"""What a report is made of, before it becomes HTML, Markdown or LaTeX. All text here is plain."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torchrig.locations import PACKAGE


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    labels: int = 1  # leading columns that name a row; the rest are figures
    shown: bool = False  # or else folded away


@dataclass(frozen=True)
class Plot:
    name: str
    caption: str  # the finding; the hardware is added to it
    draw: Callable[[Any], None]  # on matplotlib axes
    height_in: float = 2.3


@dataclass(frozen=True)
class Code:
    title: str
    text: str


Item = str | Table | Plot | Code  # a str is a sentence, and a section's first is its headline


def of_model(model: str, items: Iterable[Item]) -> Iterator[Item]:
    """Where one job has several models, everything says which it is about."""
    for item in items:
        if isinstance(item, Plot):
            yield replace(item, name=f"{item.name}-{model}", caption=f"{model}: {item.caption}")
        elif isinstance(item, str):
            yield item if model in item else f"{model}: {item}"
        else:
            yield replace(item, title=f"{model}: {item.title}")


@dataclass
class Section:
    name: str
    status: str = ""
    where: str = ""
    problems: list[str] = field(default_factory=list)  # why it failed, crashed or was skipped
    alarms: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    omitted: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)  # relative to the results folder
    items: list[Item] = field(default_factory=list)
    not_drawn: list[str] = field(default_factory=list)  # errors in its view

    @contextmanager
    def surviving(self, what: str) -> Iterator[None]:
        """An error in drawing costs `what`, and never the report."""
        try:
            yield
        except Exception as error:
            stack = traceback.extract_tb(error.__traceback__)
            place = [frame for frame in stack if Path(frame.filename).is_relative_to(PACKAGE)][-1]
            cause = f"{type(error).__name__}: {error}"
            cause += f" ({Path(place.filename).name}, line {place.lineno})"
            self.not_drawn.append(f"Could not draw {what}: {cause}. The numbers are unaffected.")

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
class Document:
    title: str
    lead: list[str]  # where and how it ran
    sections: list[Section]
    tables: list[Table] = field(default_factory=list)  # on the first screen, or folded at the end
    problems: list[str] = field(default_factory=list)  # mistakes that fail the run

    warnings: list[str] = field(default_factory=list)  # that a reader must see first

    @property
    def not_drawn(self) -> list[str]:
        return [
            f"{section.name}: {text}" for section in self.sections for text in section.not_drawn
        ]
