"""Types for an experiment's parameters, and the parsers of their values.

The host reads an experiment's annotations from its source, and checks a config's values by these
names. To Python, they are plain aliases.
"""

import itertools
import json
import math
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torchrig.core.errors import nearest

Size = int  # at least 1
Count = int  # at least 0
Positive = float  # more than 0
InputShape = list[int]  # sizes, which may also be typed as 3x224x224
Dtype = str  # a name in DTYPES, or an alias of one
Model = str  # a name in `models`, a built-in one, LIBRARY:NAME, FILE.py:FUNCTION or script:COMMAND
Command = Any  # a command line, alone or as {run: ..., commit: ...}
Optimizer = Any  # torch's name for one or FILE.py:FUNCTION, alone or as {name: ..., OPTION: ...}
CheckArgs = dict[str, Any]  # overrides `model_args`, to make the smaller model that is checked
MeshSizes = dict[str, int]  # ranks along some of dp, tp, ep and cp
Function = str  # FILE.py:FUNCTION
File = str  # a file that exists; its content is part of the fingerprint
Data = str  # like File, but it may be a folder too

DTYPES = {
    "float64": ("fp64", "f64", "double"),
    "float32": ("fp32", "f32", "float"),
    "tf32": ("tfloat32", "tensorfloat32"),
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "int8": ("i8",),
    "float8": ("fp8", "f8", "float8_e4m3fn", "e4m3"),
}
BUILTIN_MODELS = (
    "mlp",
    "resnet",
    "resnet18",
    "resnet50",
    "resnet_small",
    "cyclegan",
    "cyclegan_small",
    "transformer",
    "transformer_small",
    "gpt",
    "gpt_small",
    "llama",
    "llama_small",
    "moe",
    "moe_small",
)
LANGUAGE_MODELS = ("gpt", "llama", "moe")  # the built-in ones that take parameters
SMALL = {"layers": 2, "width": 256, "vocab": 1024}  # what their `_small` forms change
# LBFGS needs a closure and SparseAdam sparse gradients, so neither fits a plain step.
OPTIMIZERS = (
    "ASGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Muon",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGD",
)
LIBRARIES = ("torchvision", "timm", "hf")
PLAIN = "plain"  # the baseline of training variants
ONE_DEVICE = "single device"  # the baseline of parallel strategies
SCRIPT = "script"  # the source of a model that is taken from a training script
_LONGEST_SCRIPT_NAME = 40
HUB_PINS = "TORCHRIG_HUB_REVISIONS"  # an environment variable: JSON of each hub model's commit


class DefinedModel(str):
    """A `Model` parameter's value, where the config gave the model a name or arguments.

    The string itself is the name that labels the model's rows.
    """

    uses: str  # what to load, such as `gpt` or `model.py:build`
    args: dict[str, Any]  # the keyword arguments to load it with
    stated: dict[str, Any]  # `samples` and `tokens_per_sample`, where its entry has them

    def __new__(
        cls, name: str, uses: str = "", args: Any = None, stated: Any = None
    ) -> "DefinedModel":
        self = super().__new__(cls, name)
        self.uses = uses or name
        self.args = dict(args or {})
        self.stated = dict(stated or {})
        return self


@dataclass(frozen=True)
class Mesh:
    """The number of ranks along the data, tensor, expert and context parallel axes.

    Their product is the number of all the ranks. The batch is split over `dp * ep` ranks.
    """

    dp: int = 1
    tp: int = 1
    ep: int = 1
    cp: int = 1

    @staticmethod
    def of(sizes: Mapping[str, int], ranks: int) -> "Mesh":
        """Make the mesh that a config's `sizes` describe, or raise if it does not fit `ranks`.

        `ep` may also be given as a part of `dp`, as Megatron and torchtitan count it. On 8 ranks,
        their `{dp: 8, ep: 4}` becomes our `{dp: 2, ep: 4}`.
        """
        mesh = Mesh(**sizes)
        is_ep_part_of_dp = mesh.ranks == ranks * mesh.ep and mesh.dp % mesh.ep == 0
        if is_ep_part_of_dp:
            return replace(mesh, dp=mesh.dp // mesh.ep)
        if mesh.ranks != ranks:
            raise ValueError(f"needs {mesh.ranks} ranks, and there are {ranks}")
        return mesh

    @property
    def ranks(self) -> int:
        return math.prod(asdict(self).values())

    def __str__(self) -> str:
        return " x ".join(f"{axis} {size}" for axis, size in asdict(self).items() if size > 1)


def dtype_name(text: object) -> str:
    """Return the name in DTYPES for any spelling of a dtype, such as `bf16` or `torch.half`."""
    word = str(text).strip().lower().removeprefix("torch.")
    for name, aliases in DTYPES.items():
        if word == name or word in aliases:
            return name
    raise ValueError(f"unknown dtype. {nearest(word, [*DTYPES, 'fp32', 'fp16', 'bf16'])}")


def split_model(model: str, other_names: Iterable[str] = ()) -> tuple[str, str]:
    """Split a model's name into ("builtin", name), (library, name) or (file, function).

    A training script gives ("script", the command that runs it). `other_names` are only suggested
    in the error for an unknown name.
    """
    if model.startswith(f"{SCRIPT}:"):
        command = model.removeprefix(f"{SCRIPT}:").strip()
        _, words = split_command(command)
        if words[0].endswith(".py") or words[0] == "-m":
            command = f"python {command}"
        return SCRIPT, command
    if model in BUILTIN_MODELS:
        return "builtin", model

    source, _, name = model.rpartition(":")
    if (source in LIBRARIES and name) or _is_function_in_file(model):
        return source, name
    raise ValueError(
        "not a model. Give a built-in name, torchvision:NAME, timm:NAME, hf:NAME, "
        f"FILE.py:FUNCTION or script:FILE.py. {nearest(model, [*BUILTIN_MODELS, *other_names])}"
    )


def split_command(command: str) -> tuple[dict[str, str], list[str]]:
    """Split a command as a shell would, into its leading NAME=VALUE words and the rest."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise ValueError(f"cannot be split into words: {str(error).lower()}") from None

    variables = {}
    while words and re.match(r"[A-Za-z_]\w*=", words[0]):
        name, _, value = words.pop(0).partition("=")
        variables[name] = value
    if not words:
        raise ValueError("names no program. Give a command, such as `python train.py`")

    if re.fullmatch(r"(.*/)?python[\d.]*", words[0]):
        _refuse_isolated_python(words[1:])
    return variables, words


def _refuse_isolated_python(arguments: list[str]) -> None:
    """Refuse -I, -E and -S, with which Python would not import the sandbox's sitecustomize."""
    for previous, argument in itertools.pairwise(["python", *arguments]):
        if previous in ("-W", "-X"):
            continue  # it is that option's value
        if not argument.startswith("-") or argument in ("-c", "-m"):
            return  # Python's own options have ended
        if re.match("-[BbdOqsuPv]*[IES]", argument):  # alone, or after other flags, as in -uI
            raise ValueError(f"has {argument}, with which Python loads neither hooks nor guard")


def script_files(command: str) -> list[str]:
    """The script that a command runs, as a list of one. It is empty for `python -m`."""
    _, words = split_command(command)
    for word in words:
        if word in ("-m", "--module", "-c"):
            break
        if re.fullmatch(r"[^-=][^=]*\.(py|sh)", word):  # not an option, and not KEY=VALUE
            return [word]
    return []


def script_name(command: str) -> str:
    """Return the short name of a `script:` model: its script's file name, or its module's name."""
    files = script_files(command)
    if files:
        return Path(files[0]).name
    _, words = split_command(command)
    return words[words.index("-m") + 1] if "-m" in words[:-1] else Path(words[0]).name


def names_of_scripts(models: Iterable[str]) -> dict[str, str]:
    """Return a different short name for each `script:` model among `models`.

    Two commands for scripts of one name also get the words in which they differ, as in
    `train.py --fused`. If those are long or do not tell them apart, the commands are numbered.
    """
    words_by_name: dict[str, dict[str, list[str]]] = {}
    for model in models:
        if model.startswith(f"{SCRIPT}:"):
            _, command = split_model(model)
            words_by_name.setdefault(script_name(command), {})[model] = shlex.split(command)

    names: dict[str, str] = {}
    for name, words_by_model in words_by_name.items():
        distinct_names = _tell_commands_apart(name, list(words_by_model.values()))
        names.update(zip(words_by_model, distinct_names, strict=True))
    return names


def _tell_commands_apart(script: str, commands: list[list[str]]) -> list[str]:
    """Return a name for each command that runs a script named `script`. A command is its words."""
    shared_words = set.intersection(*map(set, commands))
    names = []
    for words in commands:
        own_words = [word for word in words if word not in shared_words]
        starts_with_script = bool(own_words) and Path(own_words[0]).name == script
        names.append(" ".join(own_words if starts_with_script else [script, *own_words]))

    is_too_long = len(names) > 1 and max(map(len, names)) > _LONGEST_SCRIPT_NAME
    has_duplicates = len(set(names)) < len(names)
    if is_too_long or has_duplicates:
        return [f"{script} {index + 1}" for index in range(len(names))]
    return names


def split_optimizer(value: Any) -> tuple[str, dict[str, Any]]:
    """Split an optimizer into its name (in OPTIMIZERS, or FILE.py:FUNCTION) and its options."""
    options = dict(value) if isinstance(value, dict) else {"name": value}
    name = options.pop("name", None) or options.pop("uses", None)
    if not isinstance(name, str):
        raise ValueError("needs a name, as in `AdamW` or `{name: AdamW, weight_decay: 0.1}`.")
    name = name.strip()
    if _is_function_in_file(name):
        return name, options

    by_lowercase = {optimizer.lower(): optimizer for optimizer in OPTIMIZERS}
    word = name.lower().removeprefix("torch.optim.")
    if word not in by_lowercase:
        suggestion = nearest(word, by_lowercase)
        raise ValueError(f"not an optimizer. Give torch's name or FILE.py:FUNCTION. {suggestion}")
    return by_lowercase[word], options


def _is_function_in_file(text: str) -> bool:
    file, _, function = text.rpartition(":")
    return file.endswith(".py") and function.isidentifier()


def optimizer_text(name: str, options: dict[str, Any]) -> str:
    """Write an optimizer as the report shows it, such as `AdamW(weight_decay=0.1)`."""
    short_name = Path(name).name  # a user's file loses its folders
    arguments = ", ".join(f"{key}={value}" for key, value in options.items())
    return f"{short_name}({arguments})" if arguments else short_name


def hub_repository(model: str) -> str:
    """Return the Hugging Face Hub repository of a `timm:` or `hf:` model."""
    source, name = split_model(model)
    name = name.partition("@")[0]
    return f"timm/{name}" if source == "timm" and "/" not in name else name


def hub_revision(model: str) -> str | None:
    """Return the REVISION of NAME@REVISION, or the commit that `verify --rerun` has pinned."""
    pins = json.loads(os.environ.get(HUB_PINS, "{}"))
    if pins.get(model):
        return str(pins[model])
    _, name = split_model(model)
    _, _, revision = name.partition("@")
    return revision or None
