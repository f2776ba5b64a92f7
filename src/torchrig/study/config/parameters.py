"""Checks an entry's parameters against the annotations of its experiment and of its models.

Checking also finds what a job depends on. The validator of a type such as `File` or `Model` notes
each file, model or commit that it accepts.
"""

import ast
import contextlib
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, TypeAdapter, ValidationError

from torchrig.core import locations
from torchrig.core.errors import RigError, nearest
from torchrig.core.files import to_strict_json
from torchrig.core.signature import Parameter, Signature, read_function
from torchrig.params import (
    LANGUAGE_MODELS,
    SCRIPT,
    script_files,
    split_model,
    split_optimizer,
)
from torchrig.study.config import annotations, values

# Keys under `models` that describe a model's batch, and are no arguments of its function.
_BATCH_KEYS: dict[str, Any] = {"samples": values.Size, "tokens_per_sample": values.Positive}


@dataclass
class Dependencies:
    """The files and models outside the config that a job's parameters refer to."""

    code: list[str] = field(default_factory=list)
    data: list[str] = field(default_factory=list)
    hub: list[str] = field(default_factory=list)  # the models from timm or Hugging Face
    pretrained: list[str] = field(default_factory=list)  # those of `hub` whose weights are used
    models: dict[str, dict[str, Any]] = field(default_factory=dict)  # as in the worker's Spec
    commits: list[str] = field(default_factory=list)


class ParameterChecker:
    """Validates values against a function's signature.

    `prefix` is the values' place in the config, for messages. `definitions` is the config's
    `models`. A checker is reused for the points of a sweep, since building validators is slow.
    """

    def __init__(
        self,
        signature: Signature,
        root: Path,
        prefix: str,
        definitions: dict[str, dict[str, Any]] | None = None,
    ) -> None:
        self.signature = signature
        self.root = root
        self.prefix = prefix
        self.definitions = definitions or {}
        self._adapters: dict[str, TypeAdapter[Any]] = {}
        self._model_checkers: dict[str, ParameterChecker] = {}

        # The validators of these types fill `_dependencies` and `_models` during each `check`.
        self._dependency_types = {
            "Command": Annotated[Any, AfterValidator(self._accept_command)],
            "Data": Annotated[values.Text, AfterValidator(self._accept_data)],
            "File": Annotated[values.Text, AfterValidator(self._accept_file)],
            "Function": Annotated[values.Text, AfterValidator(self._accept_function)],
            "Model": Annotated[values.Text, AfterValidator(self._accept_model)],
            "Optimizer": Annotated[Any, AfterValidator(self._accept_optimizer)],
        }
        self._dependencies = Dependencies()
        self._models: list[str] = []

    def check(
        self, params: dict[str, Any], other_keys: list[str]
    ) -> tuple[dict[str, Any], Dependencies]:
        """Validate `params`. Return them in canonical form, and what they depend on.

        The canonical form lets two spellings of a value share a fingerprint. `other_keys` are
        the keys that are valid beside the parameters, as suggestions for a misspelled one.
        """
        self._dependencies = Dependencies()
        self._models = []
        params = dict(params)

        model_args: Any = {}
        if self.signature.takes_model_args:
            model_args = params.pop("model_args", None) or {}
            other_keys = [*other_keys, "model_args"]
        if not isinstance(model_args, dict):
            problem = "must be a mapping, such as {tokens: 512}."
            raise values.refusal(f"{self.prefix}.model_args", model_args, problem)

        checked = self._check_values(params, other_keys)
        self._require_values(checked)
        self._note_dependencies_of_defaults(checked)

        for model in dict.fromkeys(self._models):
            args = self._check_model(model, model_args)
            if model_args:  # keep them in their canonical form
                checked["model_args"] = {name: args.get(name) for name in model_args}
        if checked.get("check_args") and self.signature.has("check_args", "CheckArgs"):
            self._check_small_models(checked, model_args)
        return checked, self._dependencies

    def _check_values(self, params: dict[str, Any], other_keys: list[str]) -> dict[str, Any]:
        checked = {}
        for name, value in params.items():
            if name not in self.signature.parameters and not self.signature.takes_any:
                hint = nearest(name, [*self.signature.parameters, *other_keys])
                raise RigError(f"Config: unknown parameter {self.prefix}.{name}. {hint}")
            if value is None and not self._takes_none(name):
                continue
            try:
                checked[name] = to_strict_json(self._adapter(name).validate_python(value))
            except ValidationError as error:
                raise values.explain(error, f"{self.prefix}.{name}") from None
        return checked

    def _require_values(self, checked: dict[str, Any]) -> None:
        """Raise if a parameter gets no value from the config, its default or the presets."""
        presets = self.signature.presets.values()
        for name, parameter in self.signature.parameters.items():
            in_every_preset = presets and all(name in preset for preset in presets)
            if parameter.default is None and name not in checked and not in_every_preset:
                raise RigError(f"Config: {self.prefix}.{name} is required: it has no default.")

    def _note_dependencies_of_defaults(self, checked: dict[str, Any]) -> None:
        """Add the files and models that default values name to the dependencies.

        Each default is validated only so that its validator notes what it names. A missing file is
        ignored, since it may be optional.
        """
        for name, parameter in self.signature.parameters.items():
            if name in checked:
                continue
            can_name_dependency = any(map(parameter.is_of, self._dependency_types))
            if not can_name_dependency:
                continue
            for defaults in (self.signature.defaults, *self.signature.presets.values()):
                if defaults.get(name) is not None:
                    with contextlib.suppress(ValidationError):
                        self._adapter(name).validate_python(defaults[name])

    def _check_small_models(self, checked: dict[str, Any], model_args: dict[str, Any]) -> None:
        """Validate `check_args`, the arguments of the smaller models on which checks run."""
        if checked.get("weights"):
            problem = "with `check_args` the weights are random. Remove one of the two."
            raise values.refusal(f"{self.prefix}.weights", checked["weights"], problem)

        check_args = checked["check_args"]
        full_size_models = dict(self._dependencies.models)  # which `_check_model` would replace
        for model in dict.fromkeys(self._models):
            args = self._check_model(model, model_args | check_args, check_args)
            checked["check_args"] = {name: args.get(name) for name in check_args}
        self._dependencies.models = full_size_models
        self._dependencies.pretrained.clear()  # with `check_args`, the weights are random

    def _check_model(
        self, model: str, model_args: dict[str, Any], check_args: Container[str] = ()
    ) -> dict[str, Any]:
        """Check and return a model's arguments, and note what the model depends on.

        `model_args` overrides the arguments in the model's definition under `models`. `check_args`
        names the keys of `model_args` that the user wrote under `check_args`, for error messages.
        """
        definition = dict(self.definitions.get(model, {}))
        try:
            uses = self._existing_model(str(definition.pop("uses", model)))
        except ValueError as error:
            raise RigError(f"Config: models.{model}.uses: {error}") from None

        checker = self._model_checker(model, uses, for_check_args=bool(check_args))
        for name in model_args:
            if name not in checker.signature.parameters and not checker.signature.takes_any:
                hint = nearest(name, checker.signature.parameters)
                group = "check_args" if name in check_args else "model_args"
                key = f"{self.prefix}.{group}.{name}"
                raise RigError(f"Config: {key}: {model} has no such parameter. {hint}")

        batch_keys = checker._pop_batch_keys(definition)
        args, args_dependencies = checker.check(definition | model_args, list(_BATCH_KEYS))

        self._dependencies.code += args_dependencies.code
        self._dependencies.data += args_dependencies.data
        self._note_model_source(uses, args)
        if args or model in self.definitions:
            self._dependencies.models[model] = {"uses": uses, "args": args}
        if batch_keys:
            self._dependencies.models[model]["stated"] = batch_keys
        return args

    def _model_checker(self, model: str, uses: str, *, for_check_args: bool) -> "ParameterChecker":
        """Return the checker of a model's function, with the config key for its messages."""
        if model not in self._model_checkers:
            signature = _model_signature(uses, self.root)
            self._model_checkers[model] = ParameterChecker(signature, self.root, prefix="")

        checker = self._model_checkers[model]
        if for_check_args:
            checker.prefix = f"{self.prefix}.check_args"
        elif model in self.definitions:
            checker.prefix = f"models.{model}"
        else:
            checker.prefix = f"{self.prefix}.model_args"
        return checker

    def _pop_batch_keys(self, definition: dict[str, Any]) -> dict[str, Any]:
        """Remove and return the keys that describe the batch, unless the function takes them."""
        batch_keys = {}
        for name, value_type in _BATCH_KEYS.items():
            if name in definition and name not in self.signature.parameters:
                try:
                    batch_keys[name] = TypeAdapter(value_type).validate_python(definition.pop(name))
                except ValidationError as error:
                    raise values.explain(error, f"{self.prefix}.{name}") from None
        return batch_keys

    def _note_model_source(self, uses: str, args: dict[str, Any]) -> None:
        """Add the file, the script or the hub repository of a model to the dependencies."""
        source, name = split_model(uses)
        if source.endswith(".py"):
            self._dependencies.code.append(source)
        elif source == SCRIPT:
            self._accept_command(name)  # this notes the script's files
        elif source in ("timm", "hf"):
            self._dependencies.hub.append(uses)
            if args.get("pretrained", True):
                self._dependencies.pretrained.append(uses)

    def _takes_none(self, name: str) -> bool:
        """Say whether the parameter takes None. If not, leaving it empty selects its default."""
        parameter = self.signature.parameters.get(name)
        if parameter is None:  # it goes to `**kwargs`
            return True
        annotation = ast.unparse(parameter.annotation) if parameter.annotation else ""
        return "None" in annotation or "Optional" in annotation

    def _adapter(self, name: str) -> TypeAdapter[Any]:
        if name not in self._adapters:
            parameter = self.signature.parameters.get(name, Parameter(None, None))
            value_type = annotations.pydantic_type(parameter, self._dependency_types)
            self._adapters[name] = TypeAdapter(value_type)
        return self._adapters[name]

    def _existing_model(self, text: str) -> str:
        """Return a model's canonical name, or raise ValueError if a file of it is missing."""
        source, name = split_model(text.strip(), self.definitions)
        if source.endswith(".py"):
            return f"{existing_file(source, self.root)}:{name}"
        if source == SCRIPT:
            for file in script_files(name):
                existing_file(file, self.root)
        return text.strip()

    def _accept_model(self, text: str) -> str:
        model = text.strip()
        if model not in self.definitions:
            model = self._existing_model(model)
        self._models.append(model)
        return model

    def _accept_optimizer(self, optimizer: Any) -> dict[str, Any]:
        name, options = split_optimizer(optimizer)
        if ":" in name:
            name = self._accept_function(name)
        return {"name": name} | {key: values.untyped(value) for key, value in options.items()}

    def _accept_function(self, text: str) -> str:
        file, _, function = text.strip().rpartition(":")
        if not (file.endswith(".py") and function.isidentifier()):
            raise ValueError("must be FILE.py:FUNCTION")
        file = existing_file(file, self.root)
        self._dependencies.code.append(file)
        return f"{file}:{function}"

    def _accept_command(self, command: Any) -> str | dict[str, str]:
        fields = command if isinstance(command, dict) else {"run": command}
        for key in fields:
            if key not in ("run", "commit"):
                raise ValueError(f"has the unknown key {key!r}. {nearest(key, ['run', 'commit'])}")
        run = fields.get("run")
        if not isinstance(run, str):
            raise ValueError("must be a command as text, or {run: COMMAND, commit: NAME}")

        files = script_files(run)
        if fields.get("commit") is None:
            self._dependencies.code += [existing_file(file, self.root) for file in files]
            return run.strip()
        commit = str(values.as_text(fields["commit"]))
        self._dependencies.commits.append(commit)
        return {"run": run.strip(), "commit": commit}

    def _accept_file(self, text: str) -> str:
        file = existing_file(text, self.root)
        self._dependencies.data.append(file)
        return file

    def _accept_data(self, text: str) -> str:
        name = existing_data(text, self.root)
        self._dependencies.data.append(name)
        return name


def _model_signature(uses: str, root: Path) -> Signature:
    """Read the signature of the function that builds a model.

    Only a user's function, a hub model and a built-in language model take arguments.
    """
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
    """Return a file's name as records spell it, or raise ValueError if there is no such file."""
    path = locations.expand(text, root)
    if path.is_file():
        return locations.shorten(path, root)
    siblings = [file.name for file in path.parent.glob(f"*{path.suffix}")] if path.suffix else []
    hint = nearest(path.name, siblings) if siblings else ""
    raise ValueError(f"there is no file {path}. {hint}".strip())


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
