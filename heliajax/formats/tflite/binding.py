"""The types of `operator_bindings`, the table that maps operators to the TFLite schema in both directions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from heliajax.errors import require
from heliajax.graph import Tensor

Tensors = Sequence[Any]
"""The `Tensor`s that a node reads or writes, with `None` for an absent input.

The table's callbacks assume a well-formed operator. The reader reports their `AttributeError` or `IndexError`.
"""


class Option(NamedTuple):
    """An attribute that is stored in the operator's options table.

    Attributes:
        names: The fields of the options table.
        decode: Takes the value of each field and returns the attribute.
        encode: Takes the attribute and returns the value of each field.
    """

    names: tuple[str, ...]
    decode: Callable[..., Any]
    encode: Callable[[Any], tuple[Any, ...]]


def bind_scalar(name: str) -> Option:
    """Returns an option that is stored unchanged in the field `name`."""
    return Option((name,), lambda value: value, lambda value: (value,))


def bind_vector(name: str) -> Option:
    """Returns an option for a list of numbers. An absent list is empty, and a single number is a list of one."""
    return Option((name,), lambda values: values or (), lambda values: (np.ravel(values).tolist(),))


def bind_pair(height_name: str, width_name: str) -> Option:
    """Returns an option for a `(height, width)` tuple that is stored in two fields."""
    return Option((height_name, width_name), lambda *values: values, tuple)


def bind_enum(name: str, numbers: Mapping[Any, int]) -> Option:
    """Returns an option for an enumeration. `numbers` maps each value of the attribute to the schema's number."""
    values = {number: value for value, number in numbers.items()}

    def decode(number: int) -> Any:
        require(number in values, f"option {name} is {number}, but the device supports only {list(values)}")
        return values[number]

    return Option((name,), decode, lambda value: (numbers[value],))


class AttributeTensor(NamedTuple):
    """An attribute that is stored as a constant input tensor.

    Attributes:
        attribute: The attribute's name.
        dtype: The type of the tensor that is written.
        redundant: Whether the device ignores the tensor. The tensor may then be computed, and `Binding.implied`
            supplies the attribute.
        ndmin: The minimum rank that the device needs, where the attribute may be a number or a vector.
    """

    attribute: str
    dtype: DTypeLike = np.int32
    redundant: bool = False
    ndmin: int = 0

    def build_tensor(self, node_name: str, value: Any) -> Tensor:
        """Returns a new constant that holds `value`."""
        data = np.array(value, self.dtype, ndmin=self.ndmin)
        return Tensor(f"{node_name}/{self.attribute}", data.shape, data.dtype, data=data)


type InputSlot = int | AttributeTensor | None
"""One input of a file's operator: the index of an operand, an attribute, or `None` for an input that must be absent."""


@dataclass(frozen=True)
class Binding:
    """How one operator is stored in a file.

    Attributes:
        op: The operator's name in `heliajax.ops`.
        builtin: The operator's name in the schema's `BuiltinOperator`.
        options: The name of the options table, if there is one.
        fields: The attributes that the options table holds. Any other field must have its default
            value, unless it is `ignored` or `derived`.
        inputs: The meaning of each input of the file's operator. By default all are operands, in order.
        implied: Takes the operand and output tensors, and returns the attributes that follow from them.
        derived: For each field that is only written, a function of the operands, the outputs and the attributes.
        ignored: Fields that have no effect on the device.
        when: Takes the file's input and output tensors, and returns whether this binding applies. Of the bindings
            with the same `builtin`, the first that applies is used.
    """

    op: str
    builtin: str
    options: str | None = None
    fields: Mapping[str, Option] = field(default_factory=dict)
    inputs: tuple[InputSlot, ...] | None = None
    implied: Callable[[Tensors, Tensors], Mapping[str, Any]] = lambda inputs, outputs: {}
    derived: Mapping[str, Callable[[Tensors, Tensors, Mapping[str, Any]], Any]] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()
    when: Callable[[Tensors, Tensors], bool] = lambda inputs, outputs: True
