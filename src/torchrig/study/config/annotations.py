"""Turns the annotations of an experiment's parameters into pydantic types.

The host never imports an experiment, since that would import torch. So an annotation is a syntax
tree here, and a type is recognised by its name.
"""

import ast
from collections.abc import Mapping
from functools import reduce
from operator import or_
from types import GenericAlias
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from torchrig.core.signature import Parameter
from torchrig.params import Mesh, dtype_name
from torchrig.study.config import values

_MeshAxis = Annotated[Any, BeforeValidator(values.one_of(list(vars(Mesh()))))]
_TYPES: dict[str, Any] = {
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
    "MeshSizes": Annotated[dict[_MeshAxis, values.Size], Field(min_length=1)],
    "list": Annotated[list[Any], BeforeValidator(values.listed)],
    "tuple": Annotated[list[Any], BeforeValidator(values.listed)],
}
# A value of these types may hold a comma, so text is not split into a list of them.
_FREE_TEXT = ("str", "Model", "Data", "File", "Optimizer", "Any")
# Experiments loop over lists of these types, so an empty list would measure nothing.
_LOOPED_OVER = ("Size", "Dtype", "Model", "Optimizer", "Literal")


def pydantic_type(parameter: Parameter, extra_types: Mapping[str, Any]) -> Any:
    """Return the type that a parameter's values must have. An unknown annotation allows anything.

    `extra_types` has the types, by name, that only the caller can validate, such as `File`.
    """
    annotation = parameter.annotation or _infer_annotation(parameter.default)
    return _convert(annotation, {**_TYPES, **extra_types})


def _convert(node: ast.expr | None, types: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(None):
            return type(None)
        case ast.Constant(str(name)) | ast.Name(name) | ast.Attribute(attr=name):
            return types.get(name, Any)
        case ast.BinOp(left, ast.BitOr(), right):
            return _convert(left, types) | _convert(right, types)
        case ast.Subscript(ast.Name(name) | ast.Attribute(attr=name), inner):
            arguments = inner.elts if isinstance(inner, ast.Tuple) else [inner]
            return _convert_generic(name, arguments, types)
    return Any


def _convert_generic(name: str, arguments: list[ast.expr], types: Mapping[str, Any]) -> Any:
    """Convert an annotation of the form NAME[ARGUMENTS]."""
    if name == "Literal" and all(isinstance(argument, ast.Constant) for argument in arguments):
        choices = [ast.literal_eval(argument) for argument in arguments]
        return Annotated[Any, BeforeValidator(values.one_of(choices))]

    inner_types = [_convert(argument, types) for argument in arguments]
    if name in ("Optional", "Union"):
        return reduce(or_, inner_types, type(None) if name == "Optional" else inner_types[0])
    if name in ("dict", "Mapping") and len(inner_types) == 2:
        mapping = dict[inner_types[0], inner_types[1]]  # type: ignore[valid-type]
        if ast.unparse(arguments[1]) == "Command":
            return Annotated[mapping, Field(min_length=1)]
        return mapping
    if name in ("list", "Sequence", "tuple"):
        has_fixed_length = name == "tuple" and ast.unparse(arguments[-1]) != "..."
        return _sequence_type(ast.unparse(arguments[0]), inner_types, has_fixed_length)
    return Any


def _sequence_type(item_name: str, item_types: list[Any], has_fixed_length: bool) -> Any:
    """Return a list or tuple type that also accepts a single value, or several in one text.

    `item_name` is the first item's annotation as it is written, such as "Size" or "Literal['a']".
    """
    if has_fixed_length:
        sequence = GenericAlias(tuple, tuple(item_types))
    else:
        sequence = GenericAlias(list, item_types[0])

    if item_name in _FREE_TEXT:
        to_list = values.listed
    elif has_fixed_length:
        to_list = values.dimensions
    else:
        to_list = values.comma_listed
    min_length = 1 if item_name.startswith(_LOOPED_OVER) else 0
    return Annotated[sequence, Field(min_length=min_length), BeforeValidator(to_list)]


def _infer_annotation(default: ast.expr | None) -> ast.expr | None:
    """Infer an annotation from a literal default value."""
    if isinstance(default, ast.Constant) and default.value is not None:
        return ast.Name(type(default.value).__name__)
    if isinstance(default, ast.List | ast.Tuple):
        item = _infer_annotation(default.elts[0]) if default.elts else None
        return ast.Subscript(ast.Name("list"), item) if item else ast.Name("list")
    return None
