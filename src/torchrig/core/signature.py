"""Reads a function's parameters from its source, without running any of it."""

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
    parameters: dict[str, Parameter]
    takes_any: bool  # it has **kwargs
    ranks: int = 1  # the file's RANKS: the default for the entry's `ranks`
    presets: dict[str, dict[str, Any]] = field(default_factory=dict)  # defaults by preset
    doc: str = ""  # of the file
    run_doc: str = ""
    defaults: dict[str, Any] = field(default_factory=dict)  # those that are literals
    expected_s: dict[str, float] = field(default_factory=dict)  # by preset, with the defaults
    figures: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, Any] = field(default_factory=dict)
    every_gpu: bool = False  # the file's EVERY_GPU: under `full`, also run on up to all GPUs
    has_arms: bool = False  # the file's ARMS: each arm and seed is a job of its own
    implied: tuple[
        str, ...
    ] = ()  # the model options among `parameters` that `run` does not declare

    def has(self, name: str, kind: str) -> bool:
        return name in self.parameters and self.parameters[name].is_of(kind)

    @property
    def takes_model_args(self) -> bool:
        """Whether torchrig passes `model_args` to the models, and not to the experiment's `run`."""
        has_model = any(parameter.is_of("Model") for parameter in self.parameters.values())
        return has_model and not self.takes_any and "model_args" not in self.parameters


def read_signature(path: Path) -> Signature:
    """Read the signature of an experiment's `run`, and the file's constants."""
    tree = _parse(path)
    run = _function(tree, "run")
    if run is None or not (run.args.posonlyargs or run.args.args):
        raise RigError(f"{path} must define a function run(ctx, ...) at its top level.")
    parameters = dict(list(_parameters(run).items())[1:])
    implied = _implied_parameters(tree, parameters)
    parameters |= implied
    return Signature(
        parameters=parameters,
        implied=tuple(implied),
        takes_any=run.args.kwarg is not None,
        ranks=_constant(tree, "RANKS", 1, path),
        every_gpu=_constant(tree, "EVERY_GPU", False, path),
        has_arms=_constant(tree, "ARMS", False, path),
        presets=_constant(tree, "PRESETS", {}, path),
        doc=ast.get_docstring(tree) or "",
        run_doc=ast.get_docstring(run) or "",
        defaults=_literal_defaults(tree, parameters),
        expected_s=_constant(tree, "EXPECTED_S", {}, path),
        figures=_specifications(tree, "FIGURES"),
        tables=_specifications(tree, "TABLES"),
    )


def measuring_digest(path: Path) -> str:
    """Hash an experiment's file without FIGURES and TABLES, unless its code reads them."""
    tree, lines = _parse(path), path.read_bytes().splitlines()
    uses = [node.id for node in ast.walk(tree) if isinstance(node, ast.Name)]
    drawn = [_assigned(tree, name) for name in ("FIGURES", "TABLES") if uses.count(name) == 1]
    kept: dict[int, bytes] = {}
    end = 0
    for node in tree.body:
        if not (
            isinstance(node, ast.Assign | ast.AnnAssign) and node.value and node.value in drawn
        ):
            above = [at for at in range(end, node.lineno - 1) if lines[at].strip()]
            kept |= {
                at: lines[at] for at in [*above, *range(node.lineno - 1, node.end_lineno or 0)]
            }
        end = node.end_lineno or 0
    return hashlib.sha256(
        b"\n".join([*kept.values(), *filter(bytes.strip, lines[end:])])
    ).hexdigest()


def _specifications(tree: ast.Module, name: str) -> dict[str, Any]:
    """Read FIGURES or TABLES. A constant of that name that has another purpose is ignored."""
    with contextlib.suppress(ValueError, TypeError):
        value = ast.literal_eval(_assigned(tree, name) or "None")
        if isinstance(value, dict) and all(isinstance(spec, dict) for spec in value.values()):
            is_read = [n.id for n in ast.walk(tree) if isinstance(n, ast.Name)].count(name) > 1
            if not is_read or all({"metric", "metrics"} & spec.keys() for spec in value.values()):
                return value
    return {}


def read_function(path: Path, name: str) -> Signature:
    """Read a model function's signature. An imported or decorated one may take any argument."""
    tree = _parse(path)
    function = _function(tree, name)
    if function is None:
        return Signature({}, takes_any=True)
    parameters = _parameters(function)
    for arg in function.args.posonlyargs:  # no config key can reach one
        del parameters[arg.arg]
    if function.decorator_list:
        parameters = {key: each for key, each in parameters.items() if each.default}
    return Signature(
        parameters=parameters,
        takes_any=function.args.kwarg is not None or bool(function.decorator_list),
        run_doc=ast.get_docstring(function) or "",
        defaults=_literal_defaults(tree, parameters),
    )


def _parse(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), filename=str(path))
    except SyntaxError as error:
        raise RigError(f"{path}, line {error.lineno}: {error.msg}") from None


def _function(tree: ast.Module, name: str) -> ast.FunctionDef | None:
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    return functions.get(name)


def _parameters(function: ast.FunctionDef) -> dict[str, Parameter]:
    args = function.args
    positional = [*args.posonlyargs, *args.args]
    defaults = [*[None] * (len(positional) - len(args.defaults)), *args.defaults, *args.kw_defaults]
    pairs = zip([*positional, *args.kwonlyargs], defaults, strict=True)
    return {arg.arg: Parameter(arg.annotation, default) for arg, default in pairs}


def _implied_parameters(tree: ast.Module, declared: dict[str, Parameter]) -> dict[str, Parameter]:
    """Only a file that uses `ctx.models` takes the model options. Any other would ignore them."""
    attributes = {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    if attributes.isdisjoint({"ctx.models", "ctx.model_options"}):
        return {}
    return {
        name: Parameter(ast.parse(f"{kind} | None", mode="eval").body, ast.Constant(None))
        for name, kind in MODEL_OPTIONS.items()
        if name not in declared
    }


def _literal_defaults(tree: ast.Module, parameters: dict[str, Parameter]) -> dict[str, Any]:
    """Evaluate the defaults that are literals, or names of literal constants."""
    defaults = {}
    for name, parameter in parameters.items():
        node = parameter.default
        if isinstance(node, ast.Name):
            node = _assigned(tree, node.id)
        if node is not None:
            with contextlib.suppress(ValueError):
                defaults[name] = ast.literal_eval(node)
    return defaults


def _assigned(tree: ast.Module, name: str) -> ast.expr | None:
    for node in tree.body:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            if any(isinstance(target, ast.Name) and target.id == name for target in targets):
                return node.value
    return None


def _constant(tree: ast.Module, name: str, default: Any, path: Path) -> Any:
    if (node := _assigned(tree, name)) is None:
        return default
    try:
        value = ast.literal_eval(node)
    except ValueError:
        value = None
    if not isinstance(value, type(default)):
        kind = type(default).__name__
        raise RigError(f"{path}, line {node.lineno}: {name} must be a literal {kind}.")
    return value
