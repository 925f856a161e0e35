"""Limits on the size of a `.tflite` file, and on the memory and work that a small file can demand.

Flatbuffer tables can share their contents, and a shape or an option takes a few bytes whatever its value. Each limit
therefore counts shared contents at every use, and is checked before the work that it bounds.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from heliajax.errors import HeliajaxError, prefix_errors
from heliajax.formats.tflite.schema import DTYPES, TYPE_NAMES, Vector, decode_text, schema, to_list
from heliajax.graph import Node, Tensor
from heliajax.ops import OPERATORS

LIMITS = {
    "bytes": 2**27,
    "operators": 2**14,
    "tensors": 2**16,
    "buffers": 2**17,
    "subgraphs": 2**6,
    "other tables of one kind": 2**14,
    "inputs and outputs in all": 2**17,
    "scales or zero points in all": 2**22,
    "bytes of text": 2**24,
    "bytes of metadata": 2**27,
    "bytes in all tensors": 2**29,
    "bytes of state": 2**25,
    "bytes that operators read and write": 2**30,
    "filter taps in all": 2**18,
    "axes": 2**3,
    "elements": 2**25,
    "numbers in one option": 2**6,
    "filter taps": 2**12,
    "elements once padded": 2**27,
    "elements under its windows": 2**29,
}
"""The maximum of each quantity. Those from `"axes"` on apply to one tensor or one operator, the rest to the file."""

_WINDOW_OPERATORS = {name for name, op in OPERATORS.items() if op.access_pattern in ("window", "transposed_window")}


def require_within_limit(quantity: str, count: int) -> None:
    """Raises if `count` exceeds `LIMITS[quantity]`."""
    if count > LIMITS[quantity]:
        raise HeliajaxError(f"found {count:,} {quantity}; the limit is {LIMITS[quantity]:,}")


class Totals:
    """Running totals for one file, each checked against its limit as it grows."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()

    def add_count(self, quantity: str, count: int, kind: str = "") -> None:
        """Adds `count` to the total of `quantity`. Each `kind` has its own total."""
        self._counts[quantity, kind] += count
        require_within_limit(quantity, self._counts[quantity, kind])


def _get_length(vector: Vector | bytes) -> int:
    return 0 if vector is None else len(vector)


def _count_elements(shape: Iterable[int]) -> int:
    """Counts an empty axis as 1, because the work along the other axes is still done."""
    return math.prod(max(int(length), 1) for length in shape)


def check_vector_lengths(model: schema.ModelT, totals: Totals) -> None:
    """Raises if the index lists, options or metadata of `model` are too long to iterate over."""
    for subgraph in model.subgraphs or ():
        operators = subgraph.operators or ()
        for table in (subgraph, *operators):
            totals.add_count("inputs and outputs in all", _get_length(table.inputs) + _get_length(table.outputs))
        for operator in operators:
            for options in filter(None, (operator.builtinOptions, operator.builtinOptions2)):
                lengths = [len(value) for value in vars(options).values() if isinstance(value, np.ndarray)]
                require_within_limit("numbers in one option", max(lengths, default=0))
    buffer_sizes = {index: _get_length(buffer.data) for index, buffer in enumerate(model.buffers or ())}
    metadata_size = sum(buffer_sizes.get(entry.buffer, 0) for entry in model.metadata or ())
    require_within_limit("bytes of metadata", metadata_size)


def _check_tensor_size(tensor: schema.TensorT, totals: Totals) -> int:
    """Adds `tensor` to `totals`, and returns the bytes that each use of it can touch: data, scales and name."""
    with prefix_errors(f"tensor {decode_text(tensor.name)}"):
        require_within_limit("axes", max(_get_length(tensor.shape), _get_length(tensor.shapeSignature)))
        element_count = _count_elements(to_list(tensor.shape))
        require_within_limit("elements", element_count)
    dtype = DTYPES.get(TYPE_NAMES.get(tensor.type, ""), DTYPES["INT8"])
    data_size = element_count * dtype.itemsize
    qparams = tensor.quantization
    scale_count = max(_get_length(qparams.scale), _get_length(qparams.zeroPoint)) if qparams else 0
    totals.add_count("scales or zero points in all", scale_count)
    totals.add_count("bytes in all tensors", data_size)
    if tensor.isVariable:
        totals.add_count("bytes of state", data_size)
    # The name appears in the error message of each rejected operator, and messages are copied several times.
    return data_size + 8 * scale_count + 16 * _get_length(tensor.name)


def check_subgraph_size(subgraph: schema.SubGraphT, totals: Totals) -> None:
    """Adds the tensors of `subgraph` and their uses to `totals`. No tensor data is copied."""
    bytes_per_use = {index: _check_tensor_size(tensor, totals) for index, tensor in enumerate(subgraph.tensors or ())}
    for table in (subgraph, *(subgraph.operators or ())):
        for indices in (table.inputs, table.outputs):
            byte_count = sum(bytes_per_use.get(index, 0) for index in to_list(indices))
            totals.add_count("bytes that operators read and write", byte_count)


def check_attribute_tensor(tensor: Tensor, output_count: int) -> None:
    """Raises if `tensor` is too long to be an attribute. A split may have one number for each output."""
    element_count = _count_elements(tensor.shape)
    if element_count > output_count:
        require_within_limit("numbers in one option", element_count)


def _get_image_shapes(tensors: Sequence[Tensor | None]) -> list[tuple[int, ...]]:
    """Returns the shape of each tensor, or raises unless all are present and have rank 4."""
    shapes: list[tuple[int, ...]] = [tensor.shape for tensor in tensors if tensor and len(tensor.shape) == 4]
    if len(shapes) < len(tensors):
        ranks = " and ".join(str(tensor and len(tensor.shape)) for tensor in tensors)
        raise HeliajaxError(f"the tensors have {ranks} axes; each must have 4")
    return shapes


def _check_window_size(node: Node, operands: Sequence[Tensor | None], output: Tensor) -> int:
    """Bounds the memory that a convolution or a pool needs, and returns the slices that its filter is traced as."""
    is_pool = "size" in node.attributes
    if is_pool:
        input_shape, output_shape = _get_image_shapes([operands[0], output])
        filter_shape = (1, *node.attributes["size"], 1)
    else:
        filter = operands[1] if len(operands) > 1 else None
        input_shape, filter_shape, output_shape = _get_image_shapes([operands[0], filter, output])
    filter_count, *window, filter_channels = filter_shape
    input_channels = input_shape[3]
    read_channels = max(input_channels, filter_channels)
    strides = node.attributes["stride"]
    dilations = node.attributes.get("dilation", (1, 1))

    is_grouped = node.op == "conv_2d" and filter_channels > 1
    group_count = input_channels // filter_channels if is_grouped else 1
    tap_count = 0 if is_pool else _count_elements([*window, group_count])
    require_within_limit("filter taps", tap_count)

    is_transposed = OPERATORS[node.op].access_pattern == "transposed_window"
    batch, *image, image_channels = output_shape if is_transposed else input_shape
    padded_image = [
        length + (size - 1) * dilation + stride
        for length, size, dilation, stride in zip(image, window, dilations, strides, strict=True)
    ]
    padded_shape = [batch, *padded_image, max(image_channels, filter_channels)]
    require_within_limit("elements once padded", _count_elements(padded_shape))
    if not is_pool:
        # The lowerings pad a filter with zeros up to the stride, and between groups.
        padded_filter_shape = [filter_count, *map(max, window, strides), read_channels]
        require_within_limit("elements once padded", _count_elements(padded_filter_shape))
    require_within_limit("elements under its windows", _count_elements([*output_shape[:3], *window, read_channels]))
    return tap_count


def _check_result_count(node: Node, result_count: int) -> None:
    """Raises if a split or an unpack would build more results than the file declares."""
    if result_count > len(node.outputs):
        raise HeliajaxError(f"the operator returns {result_count} tensors, but {len(node.outputs)} are declared")


def _check_broadcast_size(operands: Sequence[Tensor | None]) -> None:
    """Bounds arithmetic on constants, which runs during loading, before its result shape is checked."""
    constant_shapes = [operand.shape for operand in operands if operand and operand.constant]
    try:
        shape = np.broadcast_shapes(*constant_shapes)
    except ValueError:
        return
    require_within_limit("elements", _count_elements(shape))


def check_node_size(node: Node, tensors: Sequence[Tensor]) -> int:
    """Raises if the attributes of `node` demand more memory than its tensors declare. Returns its filter taps."""
    operands = [None if index is None else tensors[index] for index in node.inputs]
    x = operands[0] if operands else None
    if x is None or not node.outputs:
        return 0
    if node.op in _WINDOW_OPERATORS:
        return _check_window_size(node, operands, tensors[node.outputs[0]])
    if node.op == "split":
        _check_result_count(node, node.attributes["count"])
    if node.op == "unpack":
        # An axis that is out of range is reported later, by the operator.
        axis_length = next(iter(x.shape[node.attributes["axis"] :]), 0)
        _check_result_count(node, axis_length)
    if node.op.startswith("resize") and np.shape(node.attributes.get("size", ())) == (2,):
        require_within_limit("elements", _count_elements(node.attributes["size"]))
    if x.constant:
        _check_broadcast_size(operands)
    return 0
