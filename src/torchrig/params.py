"""Types for an experiment's parameters. The host knows these names, and checks values by them."""

import itertools
import json
import math
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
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
CheckArgs = dict[str, Any]  # go over `model_args`, to make the smaller model that is checked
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
    *("ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Muon", "NAdam"),
    *("RAdam", "RMSprop", "Rprop", "SGD"),
)
LIBRARIES = ("torchvision", "timm", "hf")
PLAIN, ONE_DEVICE = "plain", "single device"  # the baselines of variants and of strategies
SCRIPT = "script"  # the source of a model that is taken from a training script
HUB_PINS = "TORCHRIG_HUB_REVISIONS"  # an environment variable: JSON of each hub model's commit


class DefinedModel(str):
    """A `Model` parameter's value, where the config gave it a name or arguments."""

    uses: str
    args: dict[str, Any]
    stated: dict[str, Any]  # `samples` and `tokens_per_sample`, where its entry has them

    def __new__(
        cls, name: str, uses: str = "", args: Any = None, stated: Any = None
    ) -> "DefinedModel":
        self = super().__new__(cls, name)
        self.uses, self.args, self.stated = uses or name, dict(args or {}), dict(stated or {})
        return self


@dataclass(frozen=True)
class Mesh:
    """The ranks along each axis. Their product is all the ranks, and `dp * ep` share the batch."""

    dp: int = 1
    tp: int = 1
    ep: int = 1
    cp: int = 1

    @staticmethod
    def of(sizes: Mapping[str, int], ranks: int) -> "Mesh":
        """`ep` may also be given as a part of `dp`, as Megatron and torchtitan count it."""
        mesh = Mesh(**sizes)
        if mesh.ranks == ranks * mesh.ep and mesh.dp % mesh.ep == 0:
            return Mesh(mesh.dp // mesh.ep, mesh.tp, mesh.ep, mesh.cp)
        if mesh.ranks != ranks:
            raise ValueError(f"needs {mesh.ranks} ranks, and there are {ranks}")
        return mesh

    @property
    def ranks(self) -> int:
        return math.prod(asdict(self).values())

    def __str__(self) -> str:
        return " x ".join(f"{axis} {size}" for axis, size in asdict(self).items() if size > 1)


def dtype_name(text: object) -> str:
    word = str(text).strip().lower().removeprefix("torch.")
    for name, aliases in DTYPES.items():
        if word == name or word in aliases:
            return name
    raise ValueError(f"unknown dtype. {nearest(word, [*DTYPES, 'fp32', 'fp16', 'bf16'])}")


def split_model(model: str, other_names: Iterable[str] = ()) -> tuple[str, str]:
    """Split a model's name into ("builtin", name), (library, name) or (file, function).

    A training script gives ("script", the command that runs it).
    """
    if model.startswith(f"{SCRIPT}:"):
        command = model.removeprefix(f"{SCRIPT}:").strip()
        first = split_command(command)[1][0]
        return SCRIPT, f"python {command}" if first.endswith(".py") or first == "-m" else command
    if model in BUILTIN_MODELS:
        return "builtin", model
    source, _, name = model.rpartition(":")
    if name and (source in LIBRARIES or (source.endswith(".py") and name.isidentifier())):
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
        name, _, variables[name] = words.pop(0).partition("=")
    if not words:
        raise ValueError("names no program. Give a command, such as `python train.py`")
    if re.fullmatch(r"(.*/)?python[\d.]*", words[0]):
        for option in itertools.takewhile(lambda word: re.fullmatch("-[A-Za-z]+", word), words[1:]):
            if re.match("-[BbdOqsuPv]*[IES]", option):
                raise ValueError(f"has {option}, with which Python loads neither hooks nor guard")
    return variables, words


def script_files(command: str) -> list[str]:
    """The script that a command runs, as a list of one. It is empty for `python -m`."""
    words = split_command(command)[1]
    before_module = itertools.takewhile(lambda word: word not in ("-m", "--module", "-c"), words)
    return [word for word in before_module if re.fullmatch(r"[^-=][^=]*\.(py|sh)", word)][:1]


def split_optimizer(given: Any) -> tuple[str, dict[str, Any]]:
    """Split an optimizer into its name (in OPTIMIZERS, or FILE.py:FUNCTION) and its options."""
    options = dict(given) if isinstance(given, dict) else {"name": given}
    name = options.pop("name", None) or options.pop("uses", None)
    if not isinstance(name, str):
        raise ValueError("needs a name, as in `AdamW` or `{name: AdamW, weight_decay: 0.1}`.")
    file, _, function = name.strip().rpartition(":")
    if file.endswith(".py") and function.isidentifier():
        return name.strip(), options
    spellings = {known.lower(): known for known in OPTIMIZERS}
    word = name.strip().lower().removeprefix("torch.optim.")
    if word not in spellings:
        raise ValueError(
            f"not an optimizer. Give torch's name or FILE.py:FUNCTION. {nearest(word, spellings)}"
        )
    return spellings[word], options


def optimizer_text(name: str, options: dict[str, Any]) -> str:
    listed = ", ".join(f"{key}={value}" for key, value in options.items())
    return f"{Path(name).name}({listed})" if listed else Path(name).name


def hub_repository(model: str) -> str:
    """Return the Hugging Face Hub repository of a `timm:` or `hf:` model."""
    source, name = split_model(model)
    name = name.partition("@")[0]
    return f"timm/{name}" if source == "timm" and "/" not in name else name


def hub_revision(model: str) -> str | None:
    """Return the REVISION of NAME@REVISION, or the commit that `verify --rerun` has pinned."""
    if pinned := json.loads(os.environ.get(HUB_PINS, "{}")).get(model):
        return str(pinned)
    return split_model(model)[1].partition("@")[2] or None
