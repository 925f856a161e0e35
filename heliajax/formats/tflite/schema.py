"""The generated TFLite schema, and helpers for its objects.

A class whose name ends in `T`, such as `schema.TensorT`, is an unpacked, mutable table. An absent vector or string
is `None`, and a vector of numbers is a NumPy view of the file.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from heliajax.errors import HeliajaxError

IDENTIFIER = b"TFL3"
VERSION = 3

type Vector = Sequence[Any] | np.ndarray | None
"""A vector field of an unpacked table."""


def _list_enum_names(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if not name.startswith("_")}


BUILTIN_NAMES = _list_enum_names(schema.BuiltinOperator)
TYPE_NAMES = _list_enum_names(schema.TensorType)

DTYPES = {name: np.dtype(name.lower()) for name in ("FLOAT32", "BOOL", "UINT8", "INT8", "INT16", "INT32", "INT64")}
"""The NumPy type of each tensor type that the device computes with. INT4 is unpacked to int8."""


def to_list(vector: Vector) -> list[Any]:
    """Returns the elements of a vector as Python objects."""
    if vector is None:
        return []
    return vector.tolist() if isinstance(vector, np.ndarray) else list(vector)


def decode_text(value: str | bytes | None) -> str:
    """Returns a string field as text. The schema declares `str`, but unpacking stores `bytes`."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value or ""


def get_entry[T](entries: Sequence[T] | None, index: int, entry_kind: str) -> T:
    """Returns `entries[index]` for an `index` that was read from a file, or raises if it is out of range."""
    if entries is None or not 0 <= index < len(entries):
        raise HeliajaxError(f"the file is damaged: it refers to {entry_kind} {index}, which does not exist")
    return entries[index]


def get_builtin_name(model: schema.ModelT, operator: schema.OperatorT) -> str:
    """Returns the operator's name in `BuiltinOperator`, or a description of a custom or unknown operator."""
    code = get_entry(model.operatorCodes, operator.opcodeIndex, "operator code")
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    name = BUILTIN_NAMES.get(number, f"operator {number}")
    return f"the custom operator {decode_text(code.customCode)}" if name == "CUSTOM" else name


def register_opcode(model: schema.ModelT, builtin: str, version: int = 1) -> int:
    """Adds a version of `builtin` to the operator codes of `model` unless it is there, and returns its index."""
    number = getattr(schema.BuiltinOperator, builtin)
    codes = to_list(model.operatorCodes)
    keys = [(code.builtinCode, code.version) for code in codes]
    if (number, version) in keys:
        return keys.index((number, version))
    code = schema.OperatorCodeT(
        deprecatedBuiltinCode=min(number, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES),
        version=version,
        builtinCode=number,
    )
    model.operatorCodes = [*codes, code]
    return len(codes)
