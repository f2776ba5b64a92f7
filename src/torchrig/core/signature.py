"""Reads a function's parameters from its source, without running any of it.

The host is the process that plans the jobs, and it never imports torch. This is how it checks a
config against an experiment's `run` or a model's function. An experiment's constants, such as RANKS
and PRESETS, are read the same way, so they must be literals.
"""

import ast
import contextlib
import hashlib
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchrig.core.errors import RigError

# The keys of an entry that `ctx.models` applies, with their types.
MODEL_OPTIONS = {
    "weights": "File",
    "batch": "Size",
    "input_shape": "InputShape",
    "samples": "Size",
    "tokens_per_sample": "Positive",
}


@dataclass(frozen=True)
class Parameter:
    annotation: ast.expr | None
    default: ast.expr | None  # None where the config must give a value

    def is_of(self, kind: str) -> bool:
        """Say whether the annotation names the type `kind`, alone or within another."""
        text = ast.unparse(self.annotation) if self.annotation else ""
        return not text.startswith("Literal") and kind in re.findall(r"\w+", text)


@dataclass(frozen=True)
class Signature:
    """A function's parameters. For an experiment's `run`, it also holds the file's constants."""

    parameters: dict[str, Parameter]
    takes_any: bool  # it has **kwargs
    ranks: int = 1  # the file's RANKS: the default for the entry's `ranks`
    presets: dict[str, dict[str, Any]] = field(default_factory=dict)  # defaults by preset
    doc: str = ""  # the file's docstring
    run_doc: str = ""  # the function's docstring
    defaults: dict[str, Any] = field(default_factory=dict)  # those that are literals
    expected_s: dict[str, float] = field(default_factory=dict)  # a default job's time, by preset
    figures: dict[str, Any] = field(default_factory=dict)  # the file's FIGURES
    tables: dict[str, Any] = field(default_factory=dict)  # the file's TABLES
    every_gpu: bool = False  # the file's EVERY_GPU: under `full`, also run on up to all GPUs
    has_arms: bool = False  # the file's ARMS: each arm and seed is a job of its own
    # The model options among `parameters` that `run` does not declare.
    implied: tuple[str, ...] = ()

    def has(self, name: str, kind: str) -> bool:
        """Say whether there is a parameter `name` whose annotation names the type `kind`."""
        return name in self.parameters and self.parameters[name].is_of(kind)

    @property
    def takes_model_args(self) -> bool:
        """Whether torchrig passes `model_args` to the models, and not to the experiment's `run`."""
        has_model = any(parameter.is_of("Model") for parameter in self.parameters.values())
        return has_model and not self.takes_any and "model_args" not in self.parameters


def read_signature(path: Path) -> Signature:
    """Read the signature of an experiment's `run`, and the file's constants."""
    tree = _parse(path)
    run = _find_function(tree, "run")
    if run is None or not (run.args.posonlyargs or run.args.args):
        raise RigError(f"{path} must define a function run(ctx, ...) at its top level.")

    parameters = _parameters(run)
    context_name = next(iter(parameters))
    del parameters[context_name]
    implied = _implied_parameters(tree, parameters)
    parameters |= implied
    return Signature(
        parameters=parameters,
        implied=tuple(implied),
        takes_any=run.args.kwarg is not None,
        ranks=_read_constant(tree, "RANKS", 1, path),
        every_gpu=_read_constant(tree, "EVERY_GPU", False, path),
        has_arms=_read_constant(tree, "ARMS", False, path),
        presets=_read_constant(tree, "PRESETS", {}, path),
        doc=ast.get_docstring(tree) or "",
        run_doc=ast.get_docstring(run) or "",
        defaults=_literal_defaults(tree, parameters),
        expected_s=_read_constant(tree, "EXPECTED_S", {}, path),
        figures=_read_specifications(tree, "FIGURES"),
        tables=_read_specifications(tree, "TABLES"),
    )


def measuring_digest(path: Path) -> str:
    """Hash the part of an experiment's file that can affect a measurement.

    FIGURES and TABLES only shape the report, so they and the comments above them are left out,
    unless the file's own code reads them. Blank lines between statements are left out too.
    """
    tree = _parse(path)
    lines = path.read_bytes().splitlines()
    report_values = [
        _assigned_value(tree, name)
        for name in ("FIGURES", "TABLES")
        if _count_mentions(tree, name) == 1  # it is assigned, and never read
    ]

    # The lines are kept by their index, since two statements may share one line.
    hashed_lines: dict[int, bytes] = {}
    previous_end = 0
    for statement in tree.body:
        start = statement.lineno - 1
        end = statement.end_lineno or 0
        value = statement.value if isinstance(statement, ast.Assign | ast.AnnAssign) else None
        only_shapes_report = value is not None and value in report_values
        if not only_shapes_report:
            for index in range(previous_end, start):  # comments and decorators
                if lines[index].strip():
                    hashed_lines[index] = lines[index]
            for index in range(start, end):
                hashed_lines[index] = lines[index]
        previous_end = end

    final_comments = [line for line in lines[previous_end:] if line.strip()]
    return hashlib.sha256(b"\n".join([*hashed_lines.values(), *final_comments])).hexdigest()


def read_function(path: Path, name: str) -> Signature:
    """Read a model function's signature. An imported or decorated one may take any argument."""
    tree = _parse(path)
    function = _find_function(tree, name)
    if function is None:
        return Signature({}, takes_any=True)
    parameters = _parameters(function)
    for arg in function.args.posonlyargs:  # no config key can reach one
        del parameters[arg.arg]
    if function.decorator_list:  # the decorator may supply those that have no default
        parameters = {key: parameter for key, parameter in parameters.items() if parameter.default}
    return Signature(
        parameters=parameters,
        takes_any=function.args.kwarg is not None or bool(function.decorator_list),
        run_doc=ast.get_docstring(function) or "",
        defaults=_literal_defaults(tree, parameters),
    )


def _read_specifications(tree: ast.Module, name: str) -> dict[str, Any]:
    """Read FIGURES or TABLES. A constant of that name that has another purpose is ignored."""
    node = _assigned_value(tree, name)
    if node is None:
        return {}
    try:
        value = ast.literal_eval(node)
    except (ValueError, TypeError):
        return {}
    if not isinstance(value, dict) or not all(isinstance(spec, dict) for spec in value.values()):
        return {}

    # A constant that the file's code reads may be that code's own data, unless it names metrics.
    is_read_by_code = _count_mentions(tree, name) > 1
    each_names_a_metric = all("metric" in spec or "metrics" in spec for spec in value.values())
    if is_read_by_code and not each_names_a_metric:
        return {}
    return value


def _count_mentions(tree: ast.Module, name: str) -> int:
    """Count the places where a variable is assigned or read."""
    return sum(isinstance(node, ast.Name) and node.id == name for node in ast.walk(tree))


def _parse(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), filename=str(path))
    except SyntaxError as error:
        raise RigError(f"{path}, line {error.lineno}: {error.msg}") from None


def _find_function(tree: ast.Module, name: str) -> ast.FunctionDef | None:
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    return functions.get(name)


def _parameters(function: ast.FunctionDef) -> dict[str, Parameter]:
    args = function.args
    positional = [*args.posonlyargs, *args.args]
    # ast lists only the defaults that exist, which belong to the last positional parameters.
    no_defaults = [None] * (len(positional) - len(args.defaults))
    defaults = [*no_defaults, *args.defaults, *args.kw_defaults]
    pairs = zip([*positional, *args.kwonlyargs], defaults, strict=True)
    return {arg.arg: Parameter(arg.annotation, default) for arg, default in pairs}


def _implied_parameters(tree: ast.Module, declared: dict[str, Parameter]) -> dict[str, Parameter]:
    """Return the model options that an experiment takes without declaring them.

    Only a file that uses `ctx.models` takes them, since any other would ignore them.
    """
    attributes = {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    if attributes.isdisjoint({"ctx.models", "ctx.model_options"}):
        return {}

    implied = {}
    for name, type_name in MODEL_OPTIONS.items():
        if name not in declared:
            annotation = ast.parse(f"{type_name} | None", mode="eval").body
            implied[name] = Parameter(annotation, default=ast.Constant(None))
    return implied


def _literal_defaults(tree: ast.Module, parameters: dict[str, Parameter]) -> dict[str, Any]:
    """Evaluate the defaults that are literals, or names of literal constants."""
    defaults = {}
    for name, parameter in parameters.items():
        node = parameter.default
        if isinstance(node, ast.Name):
            node = _assigned_value(tree, node.id)
        if node is not None:
            with contextlib.suppress(ValueError):
                defaults[name] = ast.literal_eval(node)
    return defaults


def _assigned_value(tree: ast.Module, name: str) -> ast.expr | None:
    """Return the expression that the file first assigns to `name` at its top level."""
    for node in tree.body:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            if any(isinstance(target, ast.Name) and target.id == name for target in targets):
                return node.value
    return None


def _read_constant(tree: ast.Module, name: str, default: Any, path: Path) -> Any:
    """Read a constant of the file, which must be a literal of the same type as `default`."""
    node = _assigned_value(tree, name)
    if node is None:
        return default
    try:
        value = ast.literal_eval(node)
    except ValueError:
        value = None
    if not isinstance(value, type(default)):
        kind = type(default).__name__
        raise RigError(f"{path}, line {node.lineno}: {name} must be a literal {kind}.")
    return value
