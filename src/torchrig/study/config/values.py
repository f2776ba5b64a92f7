"""Pydantic types that accept values as people write them, and errors that name the key."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError

from torchrig.core.errors import RigError, nearest
from torchrig.params import DTYPES, dtype_name


def _number(value: Any) -> Any:
    """Refuse a value that is no finite number. Text that spells an integer is left to pydantic."""
    if isinstance(value, bool):
        raise ValueError("must be a number")
    if isinstance(value, str) and not value.strip().lstrip("+-").isdigit():
        try:
            value = float(value)  # YAML reads 1e3 as text
        except ValueError:
            raise ValueError("must be a number") from None
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("must be a finite number")
    return value


class YamlNumber:
    """A number from YAML that remembers its spelling: 2.10 as a version is not 2.1."""

    text: str
    is_text = False  # set once a parameter has taken it as text


class YamlInt(YamlNumber, int):
    pass


class YamlFloat(YamlNumber, float):
    pass


def as_used(value: Any) -> Any:
    """Replace each YamlNumber with a plain number, or with its text if it was used as text."""
    if isinstance(value, dict):
        return {as_used(key): as_used(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_used(item) for item in value]
    if isinstance(value, YamlNumber) and value.is_text:
        return value.text
    if isinstance(value, YamlInt):
        return int(value)
    return float(value) if isinstance(value, YamlFloat) else value


def as_typed(value: Any) -> Any:
    """Keep each YamlNumber as the user typed it: as text, if the number would be spelled otherwise.

    This is for labels: `version: 2.10` must not select the row of 2.1.
    """
    if isinstance(value, dict):
        return {name: as_typed(item) for name, item in value.items()}
    if isinstance(value, list):
        return [as_typed(item) for item in value]
    if isinstance(value, YamlNumber) and value.text != str(value):
        return value.text
    return as_used(value)


def as_text(value: Any) -> Any:
    """Turn a number into text, as the config spelled it. Any other value is left to pydantic."""
    if isinstance(value, YamlNumber):
        value.is_text = True
        return value.text
    return str(value) if isinstance(value, int | float) and not isinstance(value, bool) else value


def untyped(value: Any) -> Any:
    """Convert text such as 1e-3, which YAML does not read as a number, to a float."""
    if isinstance(value, list):
        return [untyped(item) for item in value]
    if isinstance(value, str) and re.fullmatch(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+", value):
        return float(value)
    return value


def listed(value: Any) -> Any:
    """Accept a single value, or none, where a list is expected."""
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def comma_listed(value: Any) -> Any:
    """Like `listed`, but also split text such as `a,b` at its commas."""
    if isinstance(value, str):
        return [word.strip() for word in value.split(",") if word.strip()]
    return listed(value)


def dimensions(value: Any) -> Any:
    """Parse sizes given as a list, as 64,32,16 or as 64x32x16."""
    return comma_listed(value.lower().replace("x", ",") if isinstance(value, str) else value)


Int = Annotated[int, BeforeValidator(_number)]
Float = Annotated[float, BeforeValidator(_number)]
Text = Annotated[str, BeforeValidator(as_text)]
Size = Annotated[Int, Field(gt=0)]
Count = Annotated[Int, Field(ge=0)]
Positive = Annotated[Float, Field(gt=0)]
Words = Annotated[list[Text], BeforeValidator(listed)]


def one_of(choices: Sequence[Any]) -> Callable[[Any], Any]:
    """Make a validator for `choices` that ignores case, and accepts a dtype's aliases."""

    def choose(value: Any) -> Any:
        spellings = {str(choice).lower(): choice for choice in choices}
        word = "none" if value is None else str(value).strip().lower()
        if isinstance(value, YamlNumber) and value.text.lower() in spellings:
            word = as_text(value).lower()
        has_dtype_choices = bool(DTYPES.keys() & spellings)
        if word not in spellings and has_dtype_choices:
            try:
                word = dtype_name(word)
            except ValueError:
                word = word.removeprefix("torch.")
        if word not in spellings:
            raise ValueError(f"is not valid here. {nearest(word, spellings)}")
        return spellings[word]

    return choose


def refusal(key: str, value: Any, problem: str) -> RigError:
    """Return the error for a config key whose value is wrong."""
    return RigError(f"Config: {key} = {value!r:.100}: {problem}")


def explain(
    error: ValidationError,
    prefix: str,
    keys_at: Callable[[tuple[Any, ...]], Iterable[str]] = lambda _: (),
) -> RigError:
    """Turn pydantic's first error into ours.

    `prefix` is the config key of the value that was validated. `keys_at` lists the valid keys at a
    location within that value.
    """
    first = error.errors()[0]
    location = first["loc"]
    steps = [f"[{step}]" if isinstance(step, int) else f".{step}" for step in location]
    key = (prefix + "".join(steps)).lstrip(".")

    if first["type"] in ("extra_forbidden", "invalid_key"):
        hint = nearest(location[-1], keys_at(location[:-1]))
        return RigError(f"Config: unknown key {key}. {hint}")
    if first["type"] == "missing":
        return RigError(f"Config: {key} is required.")

    problem = first["msg"].removeprefix("Value error, ").replace("Input should be", "must be")
    if first["type"] == "model_type":
        problem = "must be a mapping of keys to values"
    return refusal(key, first["input"], problem.rstrip(".") + ".")
