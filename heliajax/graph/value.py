"""The linked form of a graph, which rewrite rules match and build, and the functions that construct it."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from heliajax.graph.ir import Graph, Shape, Tensor
from heliajax.ops.concatenation import MAX_CONCATENATED_INPUTS
from heliajax.quant import Grid

_FLOAT32 = np.dtype(np.float32)


@dataclass(eq=False, repr=False)
class Value:
    """A tensor of one invocation, together with the operation that computes it.

    Attributes:
        op: `"input"`, `"constant"`, a device operator, or an intermediate operation that a pass must eliminate.
        args: The operands. An absent optional operand is `ABSENT`.
        shape: The shape in one invocation.
        attributes: The operation's static arguments.
        data: The value of a constant. Floats are held as float64, so that folding adds no rounding error.
        name: The name of the layer or tensor, if the source has one.
        source: The user's file and line, or the node's name in the user's `.tflite` file.
        dtype: The dtype of the tensor on the device.
        grid: The quantization parameters, if the tensor is quantized.
        tensor_index: The index of the tensor in an existing graph that this value stands for, if any.
        error: Why the device cannot compute this value, if a frontend has already found a reason.
        is_foreign: Whether `op` names a JAX primitive that has no translation, and so is not a device operator.
    """

    op: str
    args: tuple["Value", ...]
    shape: Shape
    attributes: dict[str, Any] = field(default_factory=dict)
    data: np.ndarray | None = None
    name: str = ""
    source: str = ""
    dtype: np.dtype = _FLOAT32
    grid: Grid | None = None
    tensor_index: int | None = None
    error: str | None = None
    is_foreign: bool = False

    @property
    def constant(self) -> bool:
        """Whether the value is the same for every input."""
        return self.data is not None

    @property
    def array(self) -> np.ndarray:
        """The data of a value that must be a constant."""
        assert self.data is not None, f"{self.op} is not a constant"
        return self.data

    @property
    def qparams(self) -> Grid:
        """The quantization parameters of a value that must be quantized."""
        assert self.grid is not None, f"{self.op} is not quantized"
        return self.grid

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size on the device in bytes."""
        return self.to_tensor(self.name).nbytes

    def copy_with(self, *args: "Value", shape: Sequence[int] | None = None, **attributes: Any) -> "Value":
        """Returns a new value of the same operation, with its leading operands, shape or some attributes replaced."""
        return replace(
            self,
            args=(*args, *self.args[len(args) :]),
            shape=self.shape if shape is None else _to_int_tuple(shape),
            attributes=self.attributes | attributes,
            tensor_index=None,
        )

    def copy_with_data(self, data: np.ndarray, **fields: Any) -> "Value":
        """Returns a new constant with this one's name and quantization parameters, and with `data`."""
        return replace(self, shape=data.shape, dtype=data.dtype, data=data, tensor_index=None, **fields)

    def overwrite_with(self, other: "Value") -> None:
        """Copies every field of `other` into this value, so that all its consumers read the new computation."""
        vars(self).update(vars(other))

    def to_tensor(self, name: str) -> Tensor:
        """Returns the graph tensor that holds this value."""
        data = None if self.data is None else self.data.astype(self.dtype, copy=False)
        return Tensor(name, self.shape, self.dtype, self.grid, data)


ABSENT = Value("absent", (), ())
"""An optional operand that is omitted, such as a missing bias."""

UNSUPPORTED = "unsupported"
"""The `op` of a value that a frontend could not convert, so that no rule matches it. `name` holds the primitive."""


class Expression(NamedTuple):
    """The inputs and outputs of a network."""

    inputs: list[Value]
    outputs: list[Value]


def _to_int_tuple(values: Iterable[int]) -> tuple[int, ...]:
    return tuple(map(int, values))


def sort_topologically(outputs: Iterable[Value]) -> list[Value]:
    """Returns `outputs` and every value that they depend on, each after its operands."""
    visited: dict[Value, None] = {}
    stack = [(value, False) for value in reversed(list(outputs))]
    while stack:
        value, operands_visited = stack.pop()
        if operands_visited:
            visited[value] = None
        elif value not in visited:
            stack.append((value, True))
            stack.extend((operand, False) for operand in reversed(value.args))
    return list(visited)


def set_default_source(value: Value, source: str) -> Value:
    """Sets `source` on `value` and, recursively, on its operands, stopping at those that have one. Returns `value`."""
    if value.args and not value.source:
        value.source = source
        for operand in value.args:
            set_default_source(operand, source)
    return value


def skip_reshapes(x: Value) -> Value:
    """Returns the value that `x` is a reshape of, which may be `x` itself."""
    while x.op == "reshape":
        x = x.args[0]
    return x


def wrap_tensor(graph: Graph, index: int | None) -> Value:
    """Returns a value without operands that stands for tensor `index` of `graph`, or `ABSENT` for `None`."""
    if index is None:
        return ABSENT
    tensor = graph.tensors[index]
    return Value(
        "constant" if tensor.constant else "input",
        (),
        tensor.shape,
        data=graph.constants.get(index),
        name=tensor.name,
        dtype=tensor.dtype,
        grid=tensor.grid,
        tensor_index=index,
    )


def make_constant(data: ArrayLike) -> Value:
    """Returns an unquantized constant, which is float32 or int32 on the device."""
    array = np.asarray(data)
    if array.dtype.kind in "biu":
        return Value("constant", (), array.shape, data=array, dtype=np.dtype(np.int32))
    return Value("constant", (), array.shape, data=array.astype(np.float64))


def make_quantized_constant(data: np.ndarray, qparams: Grid | None) -> Value:
    """Returns a constant that has the dtype of `data` on the device."""
    return Value("constant", (), data.shape, data=data, dtype=data.dtype, grid=qparams)


def make_data_movement(op: str, args: Sequence[Value], shape: Iterable[int], /, **attributes: Any) -> Value:
    """Returns an operation whose result has the dtype and quantization parameters of its first operand."""
    return Value(op, tuple(args), _to_int_tuple(shape), attributes, dtype=args[0].dtype, grid=args[0].grid)


def make_elementwise(op: str, *operands: Value | ArrayLike, **attributes: Any) -> Value:
    """Returns a float operation whose operands, values or numbers, broadcast against one another."""
    args = tuple(x if isinstance(x, Value) else make_constant(x) for x in operands)
    return Value(op, args, np.broadcast_shapes(*(x.shape for x in args)), attributes)


def make_activation(x: Value, activation: str | None) -> Value:
    """Returns `x` followed by an activation that the device can fuse, or `x` if `activation` is `None`."""
    return x if activation is None else make_elementwise("activation", x, activation=activation)


def make_reduction(op: str, x: Value, axes: Iterable[int], keepdims: bool = False) -> Value:
    """Returns the float reduction `op` of `x` over `axes`."""
    axes = tuple(sorted(int(axis) % x.ndim for axis in axes))
    if keepdims:
        shape = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
    else:
        shape = tuple(length for axis, length in enumerate(x.shape) if axis not in axes)
    return Value(op, (x,), shape, {"axis": axes, "keepdims": keepdims})


def _is_foldable(x: Value) -> bool:
    """Returns whether `x` is a constant of a float network. The constants of a quantized graph keep their tensors."""
    return x.constant and x.grid is None and x.tensor_index is None


def make_reshape(x: Value, shape: Iterable[int]) -> Value:
    """Returns `x` in `shape`. Consecutive reshapes are merged, and one that changes nothing is omitted."""
    shape = _to_int_tuple(shape)
    if _is_foldable(x):
        return make_constant(x.array.reshape(shape))
    if x.op == "reshape" and x.shape != shape:
        x = x.args[0]
    return x if x.shape == shape else make_data_movement("reshape", [x], shape, shape=shape)


def make_transpose(x: Value, permutation: Iterable[int]) -> Value:
    """Returns `x` with its axes permuted. Consecutive transposes are merged; one that moves no data is a reshape."""
    permutation = _to_int_tuple(permutation)
    if _is_foldable(x):
        return make_constant(x.array.transpose(permutation))
    if x.op == "transpose":
        permutation = tuple(x.attributes["permutation"][axis] for axis in permutation)
        x = x.args[0]
    shape = tuple(x.shape[axis] for axis in permutation)
    non_unit_axes = [axis for axis in permutation if x.shape[axis] > 1]
    if non_unit_axes == sorted(non_unit_axes):
        return make_reshape(x, shape)
    return make_data_movement("transpose", [x], shape, permutation=permutation)


def make_broadcast(x: Value, shape: Shape) -> Value:
    """Returns `x` broadcast to `shape`."""
    return x if x.shape == shape else make_data_movement("broadcast_to", [x], shape, shape=shape)


def make_slice(x: Value, begin: Iterable[int], end: Iterable[int], strides: Sequence[int] | None = None) -> Value:
    """Returns `x[begin:end:stride]` along each axis. The bounds lie inside the shape and the strides are positive."""
    begin = _to_int_tuple(begin)
    end = _to_int_tuple(end)
    strides = _to_int_tuple(strides or (1,) * x.ndim)
    shape = tuple(len(range(*bounds)) for bounds in zip(begin, end, strides, strict=True))
    if shape == x.shape:
        return x
    if max(strides) == 1:
        return make_data_movement("slice", [x], shape, begin=begin, size=shape)
    return make_data_movement("strided_slice", [x], shape, begin=begin, end=end, strides=strides)


def make_axis_slice(x: Value, axis: int, start: int, stop: int, stride: int = 1) -> Value:
    """Returns `x[start:stop:stride]` along `axis`."""
    begin, end, strides = [0] * x.ndim, list(x.shape), [1] * x.ndim
    begin[axis], end[axis], strides[axis] = start, stop, stride
    return make_slice(x, begin, end, strides)


def make_split(x: Value, axis: int, shapes: Sequence[Shape]) -> list[Value]:
    """Returns consecutive slices of `x` along `axis`, reshaped to `shapes`."""
    slices = []
    start = 0
    for shape in shapes:
        stop = start + math.prod(shape) * x.shape[axis] // x.size
        slices.append(make_reshape(make_axis_slice(x, axis, start, stop), shape))
        start = stop
    return slices


def make_concatenation(xs: Sequence[Value], axis: int) -> Value:
    """Returns `xs` concatenated along `axis`, in several stages if they exceed the device's operand limit."""
    xs = [x for x in xs if x.shape[axis]]
    if len(xs) > MAX_CONCATENATED_INPUTS:
        groups = itertools.batched(xs, MAX_CONCATENATED_INPUTS)
        return make_concatenation([make_concatenation(group, axis) for group in groups], axis)
    if all(map(_is_foldable, xs)):
        return make_constant(np.concatenate([x.array for x in xs], axis))
    if len(xs) == 1:
        return xs[0]
    shape = list(xs[0].shape)
    shape[axis] = sum(x.shape[axis] for x in xs)
    return make_data_movement("concatenate", xs, shape, axis=axis)


def make_tile(x: Value, multiples: Sequence[int]) -> Value:
    """Returns `x` repeated `multiples[axis]` times along each axis."""
    for axis, count in enumerate(multiples):
        x = make_concatenation([x] * count, axis)
    return x


def make_stack(xs: Sequence[Value], axis: int) -> Value:
    """Returns `xs` stacked along a new axis."""
    axis %= xs[0].ndim + 1
    expanded = [make_reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in xs]
    return make_concatenation(expanded, axis)


def make_pad(x: Value, paddings: Sequence[Sequence[int]], fill_value: float = 0.0) -> Value:
    """Returns `x` with `(before, after)` elements of the real `fill_value` on each axis. A negative padding crops."""
    cropped = np.maximum(np.negative(paddings), 0)
    added = np.maximum(paddings, 0)
    x = make_slice(x, cropped[:, 0], x.shape - cropped[:, 1])
    if not added.any():
        return x
    shape = x.shape + added.sum(axis=1)
    added_pairs = tuple(map(_to_int_tuple, added))
    if fill_value:
        return make_data_movement("padv2", [x, make_constant(fill_value)], shape, margins=added_pairs)
    return make_data_movement("pad", [x], shape, margins=added_pairs)


def unbroadcast_constant(data: ArrayLike, ndim: int) -> np.ndarray:
    """Returns `data` as float64 of rank `ndim`, with length 1 on each axis along which it does not vary."""
    array = np.array(data, np.float64, ndmin=ndim)
    for axis in range(ndim):
        first_slice = array.take([0], axis)
        if np.allclose(array, first_slice, rtol=1e-6, atol=0):
            array = first_slice
    return array


def make_affine(x: Value, scale: ArrayLike = 1.0, shift: ArrayLike = 0.0) -> Value:
    """Returns `scale * x + shift`, for constants that broadcast to the shape of `x`."""
    scales = unbroadcast_constant(scale, x.ndim)
    shifts = unbroadcast_constant(shift, x.ndim)
    # JAX computes a mean as a sum times a reciprocal that is rounded to float32, which leaves a scale near 1.
    if np.allclose(scales, 1, rtol=1e-6, atol=0):
        scales = np.ones_like(scales)
    if (scales == 1).all() and not shifts.any():
        return x
    return Value("affine", (x,), x.shape, {"scale": scales, "shift": shifts})
