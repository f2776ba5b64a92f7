"""The options and helpers that several commands use."""

import importlib.util
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from torchrig.core import formatting, own_outputs
from torchrig.core.errors import RigError
from torchrig.core.files import plain

if TYPE_CHECKING:
    from torchrig.report.document import Section


def _check_html_file(file: Path | None) -> Path | None:
    """Refuse an `--html` file that exists and is not a page of ours.

    In `--html *.json`, the shell makes the first input file the option's value, and that file must
    not be overwritten.
    """
    if file:
        own_outputs.require_replaceable(file, own_outputs.PAGE, "Give --html a new file name.")
    return file


Html = Annotated[
    Path | None,
    Option(metavar="FILE", help="Also write an HTML page.", callback=_check_html_file),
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
        printable = "".join(
            character if character.isprintable() or character == "\n" else "?" for character in line
        )
        print(printable, file=file, flush=True)


def print_json(value: Any) -> None:
    """Print strict JSON, in which NaN and infinities are null."""
    print(json.dumps(plain(value), indent=1))


def section_lines(section: "Section", hidden_column: str | None = None) -> Iterator[str]:
    """Yield a report's section as lines for the terminal, without figures and folded tables.

    A table that begins with the column `hidden_column` is shown without it.
    """
    yield from section.sentences
    for table in section.tables:
        if not table.shown:
            continue
        first_shown = 1 if table.columns[0] == hidden_column else 0
        columns = table.columns[first_shown:]
        rows = [row[first_shown:] for row in table.rows]
        label_columns = max(0, table.labels - first_shown)
        yield f"\n{table.title}"
        yield from formatting.text_table(columns, rows, label_columns)
    warnings = [alarm for alarm in section.alarms if alarm not in section.sentences]
    yield from _titled_list("Warnings", warnings)
    yield from _titled_list("Notes", section.notes + section.not_drawn)
    yield from _titled_list("Left out", section.omitted)


def _titled_list(title: str, texts: Sequence[str]) -> Iterator[str]:
    if texts:
        yield f"\n{title}"
    for text in texts:
        yield f"  {text}"


def parse_shape(text: str | None) -> list[int]:
    """Turn "3x224x224" into its sizes. With no text, the list is empty."""
    if not text:
        return []
    if not re.fullmatch(r"[1-9]\d*([x, ]+[1-9]\d*)*", text):
        raise RigError(f"--input-shape {text}: give positive sizes, such as 3x224x224.")
    return [int(size) for size in re.findall(r"\d+", text)]


def require_torch(command: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise RigError(f"{command} needs PyTorch. Run `pip install torch torchvision`.")


def resolve_model(model: str, model_arguments: list[str] | None) -> str:
    """Check a model's name and its `--model-arg`s, as a config's would be checked."""
    from torchrig.study.config.model_arguments import defined_model

    return defined_model(model, model_arguments or [], Path.cwd())
