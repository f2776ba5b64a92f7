"""Checks an entry's parameters against the annotations of its experiment and of its models."""

import ast
import contextlib
from collections.abc import Container
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError

from torchrig.core import locations
from torchrig.core.errors import RigError, nearest
from torchrig.core.files import to_strict_json
from torchrig.core.signature import Parameter, Signature, read_function
from torchrig.params import (
    LANGUAGE_MODELS,
    SCRIPT,
    Mesh,
    dtype_name,
    script_files,
    split_model,
    split_optimizer,
)
from torchrig.study.config import values

_PLAIN: dict[str, Any] = {
    "int": values.Int,
    "float": values.Float,
    "str": values.Text,
    "bool": bool,
    "Size": values.Size,
    "Count": values.Count,
    "Positive": values.Positive,
    "InputShape": Annotated[list[values.Size], BeforeValidator(values.dimensions)],
    "Dtype": Annotated[str, BeforeValidator(dtype_name)],
    "CheckArgs": dict[str, Any],
    "MeshSizes": Annotated[
        dict[Annotated[Any, BeforeValidator(values.one_of([*vars(Mesh())]))], values.Size],
        Field(min_length=1),
    ],
    "list": Annotated[list[Any], BeforeValidator(values.listed)],
    "tuple": Annotated[list[Any], BeforeValidator(values.listed)],
}
_STATED: dict[str, Any] = {"samples": values.Size, "tokens_per_sample": values.Positive}


@dataclass
class Dependencies:
    """The files and models outside the config that a job's parameters refer to."""

    code: list[str] = field(default_factory=list)
    data: list[str] = field(default_factory=list)
    hub: list[str] = field(default_factory=list)
    pretrained: list[str] = field(default_factory=list)  # those of `hub` whose weights are used
    models: dict[str, dict[str, Any]] = field(default_factory=dict)  # as in the worker's Spec
    commits: list[str] = field(default_factory=list)


class ParameterChecker:
    """Validates values against a function's signature. `definitions` is the config's `models`."""

    def __init__(
        self,
        signature: Signature,
        root: Path,
        prefix: str,
        definitions: dict[str, dict[str, Any]] | None = None,
    ) -> None:
        self.signature, self.root, self.prefix = signature, root, prefix
        self.definitions = definitions or {}
        self._named = Dependencies()
        self._models: list[str] = []
        self._adapters: dict[str, TypeAdapter[Any]] = {}
        self._of_models: dict[str, ParameterChecker] = {}

    def check(
        self, given: dict[str, Any], other_keys: list[str]
    ) -> tuple[dict[str, Any], Dependencies]:
        """Validate `given`.

        Return it in canonical form, so that two spellings of a value share a fingerprint, and what
        it depends on.
        """
        self._named, self._models, given = Dependencies(), [], dict(given)
        model_args: Any = {}
        if self.signature.takes_model_args:
            model_args = given.pop("model_args", None) or {}
            other_keys = [*other_keys, "model_args"]
        if not isinstance(model_args, dict):
            problem = "must be a mapping, such as {tokens: 512}."
            raise values.refusal(f"{self.prefix}.model_args", model_args, problem)
        checked = self._check_values(given, other_keys)
        self._name_defaults(checked)
        for model in dict.fromkeys(self._models):
            args = self._check_model(model, model_args)
            if model_args:
                checked["model_args"] = {name: args.get(name) for name in model_args}
        if checked.get("check_args") and self.signature.has("check_args", "CheckArgs"):
            self._check_smaller(checked, model_args)
        return checked, self._named

    def _check_smaller(self, checked: dict[str, Any], model_args: dict[str, Any]) -> None:
        """`check_args` are arguments of the models too."""
        given, models = checked["check_args"], dict(self._named.models)
        if checked.get("weights"):
            problem = "with `check_args` the weights are random. Remove one of the two."
            raise values.refusal(f"{self.prefix}.weights", checked["weights"], problem)
        for model in dict.fromkeys(self._models):
            args = self._check_model(model, model_args | given, given)
            checked["check_args"] = {name: args.get(name) for name in given}
        self._named.models = models
        self._named.pretrained.clear()

    def _check_values(self, given: dict[str, Any], other_keys: list[str]) -> dict[str, Any]:
        known, checked = self.signature.parameters, {}
        for name, value in given.items():
            if name not in known and not self.signature.takes_any:
                hint = nearest(name, [*known, *other_keys])
                raise RigError(f"Config: unknown parameter {self.prefix}.{name}. {hint}")
            try:
                if value is not None or self._takes_none(name):
                    checked[name] = to_strict_json(self._adapter(name).validate_python(value))
            except ValidationError as error:
                raise values.explain(error, f"{self.prefix}.{name}", lambda _: ()) from None
        presets = self.signature.presets.values()
        for name, parameter in known.items():
            in_presets = presets and all(name in preset for preset in presets)
            if parameter.default is None and name not in checked and not in_presets:
                raise RigError(f"Config: {self.prefix}.{name} is required: it has no default.")
        return checked

    def _name_defaults(self, checked: dict[str, Any]) -> None:
        """Add the files that default values name to the dependencies.

        A missing one is ignored, since it may be optional.
        """
        for name, parameter in self.signature.parameters.items():
            kinds = ("Command", "Data", "File", "Function", "Model", "Optimizer")
            if name in checked or not any(map(parameter.is_of, kinds)):
                continue
            for defaults in (self.signature.defaults, *self.signature.presets.values()):
                if defaults.get(name) is not None:
                    with contextlib.suppress(ValidationError):
                        self._adapter(name).validate_python(defaults[name])

    def _check_model(
        self, model: str, model_args: dict[str, Any], check_args: Container[str] = ()
    ) -> dict[str, Any]:
        """Check and return a model's arguments. The entry's override those under `models`."""
        given = dict(self.definitions.get(model, {}))
        try:
            uses = self._existing_model(str(given.pop("uses", model)))
        except ValueError as error:
            raise RigError(f"Config: models.{model}.uses: {error}") from None
        if model not in self._of_models:
            self._of_models[model] = ParameterChecker(
                _model_signature(uses, self.root), self.root, ""
            )
        checker = self._of_models[model]
        checker.prefix = (
            f"models.{model}" if model in self.definitions else f"{self.prefix}.model_args"
        )
        if check_args:
            checker.prefix = f"{self.prefix}.check_args"
        for name in model_args.keys() - checker.signature.parameters.keys():
            if not checker.signature.takes_any:
                hint = nearest(name, checker.signature.parameters)
                key = f"{self.prefix}.{'check' if name in check_args else 'model'}_args.{name}"
                raise RigError(f"Config: {key}: {model} has no such parameter. {hint}")
        stated = self._stated_batch(given, checker)
        args, named = checker.check(given | model_args, list(_STATED))
        self._named.code += named.code
        self._named.data += named.data
        source, name = split_model(uses)
        if source.endswith(".py"):
            self._named.code.append(source)
        elif source == SCRIPT:
            self._command(name)
        elif source in ("timm", "hf"):
            self._named.hub.append(uses)
            if args.get("pretrained", True):
                self._named.pretrained.append(uses)
        if args or model in self.definitions:
            self._named.models[model] = {"uses": uses, "args": args}
        if stated:
            self._named.models[model]["stated"] = stated
        return args

    def _stated_batch(self, given: dict[str, Any], checker: "ParameterChecker") -> dict[str, Any]:
        """Remove the keys that describe the batch, unless they name the model's own parameters."""
        stated = {}
        for name, kind in _STATED.items():
            if name in given and name not in checker.signature.parameters:
                try:
                    stated[name] = TypeAdapter(kind).validate_python(given.pop(name))
                except ValidationError as error:
                    raise values.explain(error, f"{checker.prefix}.{name}", lambda _: ()) from None
        return stated

    def _takes_none(self, name: str) -> bool:
        """Say whether None is a valid value. If it is not, an empty value means the default."""
        parameter = self.signature.parameters.get(name)
        return parameter is None or (
            parameter.annotation is not None
            and any(word in ast.unparse(parameter.annotation) for word in ("None", "Optional"))
        )

    def _adapter(self, name: str) -> TypeAdapter[Any]:
        if name not in self._adapters:
            parameter = self.signature.parameters.get(name, Parameter(None, None))
            kind = self._type(parameter.annotation or _implied(parameter.default))
            self._adapters[name] = TypeAdapter(kind)
        return self._adapters[name]

    def _type(self, node: ast.expr | None) -> Any:
        """Turn an annotation into a pydantic type. An unknown annotation allows anything."""
        match node:
            case ast.Constant(None):
                return type(None)
            case ast.Constant(str(text)) if text.isidentifier():
                return self._type(ast.Name(text))
            case ast.Name(name) | ast.Attribute(attr=name):
                if name in ("Optimizer", "Command"):
                    parse = self._optimizer if name == "Optimizer" else self._command
                    return Annotated[Any, AfterValidator(parse)]
                checks = {"Model": self._model, "Function": self._function}
                checks |= {"File": self._file, "Data": self._data}
                if name in checks:
                    return Annotated[values.Text, AfterValidator(checks[name])]
                return _PLAIN.get(name, Any)
            case ast.BinOp(left, ast.BitOr(), right):
                return self._type(left) | self._type(right)
            case ast.Subscript(ast.Name(name) | ast.Attribute(attr=name), inner):
                return self._generic(name, inner.elts if isinstance(inner, ast.Tuple) else [inner])
        return Any

    def _generic(self, name: str, inner: list[ast.expr]) -> Any:
        if name == "Literal" and all(isinstance(item, ast.Constant) for item in inner):
            choices = [ast.literal_eval(item) for item in inner]
            return Annotated[Any, BeforeValidator(values.one_of(choices))]
        kinds = [self._type(item) for item in inner]
        if name in ("Optional", "Union"):
            return reduce(or_, kinds, type(None) if name == "Optional" else kinds[0])
        if name in ("dict", "Mapping") and len(kinds) == 2:
            mapping = dict[kinds[0], kinds[1]]  # type: ignore[valid-type]
            if ast.unparse(inner[1]) == "Command":
                return Annotated[mapping, Field(min_length=1)]
            return mapping
        if name not in ("list", "Sequence", "tuple"):
            return Any
        fixed = name == "tuple" and ast.unparse(inner[-1]) != "..."
        whole = GenericAlias(tuple, tuple(kinds)) if fixed else GenericAlias(list, kinds[0])
        free_text = ast.unparse(inner[0]) in ("str", "Model", "Data", "File", "Optimizer", "Any")
        spread = values.comma_listed
        if free_text:
            spread = values.listed
        elif fixed:
            spread = values.dimensions
        # Experiments loop over lists of these types, so an empty list would measure nothing.
        least = (
            1
            if ast.unparse(inner[0]).startswith(("Size", "Dtype", "Model", "Optimizer", "Literal"))
            else 0
        )
        return Annotated[whole, Field(min_length=least), BeforeValidator(spread)]

    def _model(self, text: str) -> str:
        model = text.strip()
        if model not in self.definitions:
            model = self._existing_model(model)
        self._models.append(model)
        return model

    def _existing_model(self, text: str) -> str:
        source, name = split_model(text.strip(), self.definitions)
        if source.endswith(".py"):
            return f"{existing_file(source, self.root)}:{name}"
        for file in script_files(name) if source == SCRIPT else ():
            existing_file(file, self.root)
        return text.strip()

    def _optimizer(self, given: Any) -> dict[str, Any]:
        name, options = split_optimizer(given)
        options = {key: values.untyped(value) for key, value in options.items()}
        if ":" not in name:
            return {"name": name} | options
        return {"name": self._function(name)} | options

    def _function(self, text: str) -> str:
        file, _, function = text.strip().rpartition(":")
        if not (file.endswith(".py") and function.isidentifier()):
            raise ValueError("must be FILE.py:FUNCTION")
        self._named.code.append(file := existing_file(file, self.root))
        return f"{file}:{function}"

    def _command(self, given: Any) -> str | dict[str, str]:
        keys = dict(given) if isinstance(given, dict) else {"run": given}
        for key in keys.keys() - {"run", "commit"}:
            raise ValueError(f"has the unknown key {key!r}. {nearest(key, ['run', 'commit'])}")
        if not isinstance(run := keys.get("run"), str):
            raise ValueError("must be a command as text, or {run: COMMAND, commit: NAME}")
        files = script_files(run)
        if keys.get("commit") is None:
            self._named.code += [existing_file(file, self.root) for file in files]
            return run.strip()
        self._named.commits.append(commit := str(values.as_text(keys["commit"])))
        return {"run": run.strip(), "commit": commit}

    def _file(self, text: str) -> str:
        self._named.data.append(file := existing_file(text, self.root))
        return file

    def _data(self, text: str) -> str:
        self._named.data.append(name := existing_data(text, self.root))
        return name


def _model_signature(uses: str, root: Path) -> Signature:
    source, name = split_model(uses)
    if source.endswith(".py"):
        return read_function(locations.expand(source, root), name)
    if source in ("timm", "hf"):
        return read_function(
            locations.PACKAGE / "models/hub.py",
            "from_timm" if source == "timm" else "from_transformers",
        )
    if source == "builtin" and name.removesuffix("_small") in LANGUAGE_MODELS:
        return read_function(locations.PACKAGE / "models/language.py", name.removesuffix("_small"))
    return Signature({}, takes_any=False)


def existing_file(text: str, root: Path) -> str:
    path = locations.expand(text, root)
    if not path.is_file():
        beside = [p.name for p in path.parent.glob(f"*{path.suffix}")] if path.suffix else []
        hint = nearest(path.name, beside) if beside else ""
        raise ValueError(f"there is no file {path}. {hint}".strip())
    return locations.shorten(path, root)


def existing_data(text: str, root: Path) -> str:
    """Like `existing_file`, but a folder will do too."""
    path = locations.expand(text, root)
    if not path.is_dir():
        return existing_file(text, root)
    if root.is_relative_to(path):
        raise ValueError("holds the study and its results. Name the folders of the data.")
    if not any(file.is_file() for file in path.rglob("*")):
        raise ValueError(f"the folder {path} holds no file.")
    return locations.shorten(path, root)


def _implied(default: ast.expr | None) -> ast.expr | None:
    """Infer an annotation from a literal default value."""
    if isinstance(default, ast.Constant) and default.value is not None:
        return ast.Name(type(default.value).__name__)
    if isinstance(default, ast.List | ast.Tuple):
        inner = _implied(default.elts[0]) if default.elts else None
        return ast.Subscript(ast.Name("list"), inner) if inner else ast.Name("list")
    return None
