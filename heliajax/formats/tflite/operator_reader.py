"""Converts an operator of an unpacked `.tflite` file to a `Node`, by its binding."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from heliajax.errors import HeliajaxError, require
from heliajax.formats.tflite.binding import AttributeTensor, Binding
from heliajax.formats.tflite.limits import check_attribute_tensor
from heliajax.formats.tflite.lstm import INTERMEDIATES
from heliajax.formats.tflite.schema import get_entry, schema, to_list
from heliajax.graph import Node, Tensor
from heliajax.quant.argument_checks import make_hashable

_FIXED_BATCH_HINT = "convert the model with a fixed batch size"


def _read_options(binding: Binding, operator: schema.OperatorT) -> dict[str, Any]:
    """Returns the attributes in the options table. Raises if a field that is not modelled differs from its default."""
    if binding.options is None:
        return {}
    defaults = getattr(schema, binding.options + "T")()
    options = operator.builtinOptions or operator.builtinOptions2 or defaults
    require(type(options) is type(defaults), f"the options are {type(options).__name__}, not {binding.options}")

    known_names = {*binding.ignored, *binding.derived}
    for option in binding.fields.values():
        known_names.update(option.names)
    for name, value in vars(options).items():
        if name not in known_names:
            default = getattr(defaults, name)
            require(make_hashable(value) == default, f"option {name} is {value}, but only {default} is supported")

    attributes = {}
    for attribute, option in binding.fields.items():
        values = [make_hashable(getattr(options, name)) for name in option.names]
        attributes[attribute] = option.decode(*values)
    return attributes


def _read_attribute_tensor(attribute: str, tensor: Tensor, output_count: int) -> Any:
    require(tensor.constant, f"{attribute} is computed; it must be a constant, so {_FIXED_BATCH_HINT}")
    require(tensor.dtype.kind == "i", f"{attribute} is {tensor.dtype}; it must hold signed integers")
    check_attribute_tensor(tensor, output_count)
    return make_hashable(tensor.data)


def _apply_binding(
    binding: Binding,
    operator: schema.OperatorT,
    inputs: Sequence[int | None],
    outputs: tuple[int, ...],
    tensors: Sequence[Tensor],
) -> Node:
    """Splits the operator's `inputs` into operands and attributes, and returns the node."""
    attributes = _read_options(binding, operator)
    slots = binding.inputs or tuple(range(len(inputs)))
    has_extra_inputs = any(index is not None for index in inputs[len(slots) :])
    require(not has_extra_inputs, f"the operator has {len(inputs)} inputs, but takes at most {len(slots)}")

    operands: list[int | None] = [None] * sum(isinstance(slot, int) for slot in slots)
    attribute_tensors = {}
    for position, (slot, index) in enumerate(zip_longest(slots, inputs)):
        if index is None:
            continue
        if isinstance(slot, int):
            operands[slot] = index
        elif isinstance(slot, AttributeTensor):
            attribute_tensors[slot.attribute] = index
            if not slot.redundant:
                attributes[slot.attribute] = _read_attribute_tensor(slot.attribute, tensors[index], len(outputs))
        else:
            raise HeliajaxError(f"input {position} is present, but the device does not support it")

    if operator.intermediates is not None and len(operator.intermediates) == len(INTERMEDIATES):
        for key, index in zip(INTERMEDIATES, to_list(operator.intermediates), strict=True):
            get_entry(tensors, index, "tensor")
            attribute_tensors[key] = index

    operand_tensors = [None if index is None else tensors[index] for index in operands]
    attributes |= binding.implied(operand_tensors, [tensors[index] for index in outputs])
    return Node(binding.op, tuple(operands), outputs, attributes, attribute_tensors)


def _describe_unsupported(input_tensors: Sequence[Tensor | None]) -> str:
    """Returns the error message for an operator without a binding. One on plain int32 probably computes a shape."""
    is_plain_int32 = [tensor and tensor.dtype == np.int32 and not tensor.grid for tensor in input_tensors]
    if is_plain_int32 and all(is_plain_int32):
        return f"the operator is not supported; if it computes a shape, {_FIXED_BATCH_HINT}"
    return "the operator is not supported; replace it with supported operators, or leave it out of the model"


def read_node(builtin: str, operator: schema.OperatorT, tensors: Sequence[Tensor], bindings: Sequence[Binding]) -> Node:
    """Returns the node for `operator`, whose name in the schema is `builtin`, or raises if no binding fits it."""
    inputs = [None if index == -1 else index for index in to_list(operator.inputs)]
    outputs = tuple(to_list(operator.outputs))
    input_tensors = [None if index is None else get_entry(tensors, index, "tensor") for index in inputs]
    output_tensors = [get_entry(tensors, index, "tensor") for index in outputs]
    candidates = [binding for binding in bindings if binding.builtin == builtin]
    if not candidates:
        raise HeliajaxError(_describe_unsupported(input_tensors))
    try:
        binding = next(binding for binding in candidates if binding.when(input_tensors, output_tensors))
        return _apply_binding(binding, operator, inputs, outputs, tensors)
    except (IndexError, AttributeError, StopIteration):
        raise HeliajaxError(f"the {len(inputs)} inputs and {len(outputs)} outputs do not fit the operator") from None
