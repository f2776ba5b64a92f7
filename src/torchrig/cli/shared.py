"""The options and helpers that several commands use."""

import importlib.util
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from torchrig.core import formatting, own_outputs
from torchrig.core.errors import RigError

if TYPE_CHECKING:
    from torchrig.report.document import Section


def _replaceable_page(file: Path | None) -> Path | None:
    """With a pattern after `--html`, the shell makes the first input file its value."""
    if file:
        own_outputs.require_replaceable(file, own_outputs.PAGE, "Give --html a new file name.")
    return file


Html = Annotated[
    Path | None,
    Option(metavar="FILE", help="Also write an HTML page.", callback=_replaceable_page),
]
AsJson = Annotated[bool, Option("--json", help="Print every figure, unrounded.")]
SampleShape = Annotated[str | None, Option(help="The shape of one sample, such as 3x224x224.")]
ModelArguments = Annotated[
    list[str] | None, Option(metavar="NAME=VALUE", help="An argument for the model's function.")
]
MODEL_HELP = (
    "A name in `models`, a built-in one, torchvision:NAME, timm:NAME, hf:NAME, FILE.py:FUNCTION "
    "or 'script:FILE.py ARGUMENTS'."
)


def print_lines(lines: Iterable[str], file: Any = None) -> None:
    """Print with control characters replaced, since a name in a trace or archive may hold some."""
    for line in lines:
        print(
            "".join(c if c.isprintable() or c == "\n" else "?" for c in line), file=file, flush=True
        )


def section_lines(section: "Section", hidden_columns: int = 0) -> Iterator[str]:
    """A report's section for the terminal, without its figures and its folded tables."""
    yield from section.sentences
    for table in (table for table in section.tables if table.shown):
        columns, *rows = (line[hidden_columns:] for line in (table.columns, *table.rows))
        yield f"\n{table.title}"
        yield from formatting.text_table(columns, rows, max(0, table.labels - hidden_columns))
    for title, texts in (
        ("Warnings", [text for text in section.alarms if text not in section.sentences]),
        ("Notes", section.notes + section.not_drawn),
        ("Left out", section.omitted),
    ):
        if texts:
            yield from (f"\n{title}", *(f"  {text}" for text in texts))


def parse_shape(given: str | None) -> list[int]:
    if given and not re.fullmatch(r"[1-9]\d*([x, ]+[1-9]\d*)*", given):
        raise RigError(f"--input-shape {given}: give positive sizes, such as 3x224x224.")
    return [*map(int, re.findall(r"\d+", given or ""))]


def require_torch(command: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise RigError(f"{command} needs PyTorch. Run `pip install torch torchvision`.")


def resolve_model(model: str, words: list[str] | None) -> str:
    """Check a model's name and its `--model-arg`s, as a config's would be checked."""
    from torchrig.study.config.model_arguments import defined_model

    return defined_model(model, words or [], Path.cwd())
