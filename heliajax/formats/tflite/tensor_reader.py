"""Converts a tensor of an unpacked `.tflite` file to a `Tensor`."""

import math

import numpy as np

from heliajax.errors import require
from heliajax.formats.tflite.schema import DTYPES, TYPE_NAMES, decode_text, get_entry, schema, to_list
from heliajax.graph import Tensor
from heliajax.graph.ir import make_constant_grid
from heliajax.quant import Grid, unpack_int4


def get_buffer(model: schema.ModelT, index: int) -> memoryview:
    """Returns the bytes of a buffer without copying them."""
    buffer = get_entry(model.buffers, index, "buffer")
    require(buffer.offset <= 1, f"buffer {index} is stored outside the flatbuffer, where the device cannot read it")
    return memoryview(b"") if buffer.data is None else np.asarray(buffer.data).data


def _read_qparams(
    tensor: schema.TensorT, shape: tuple[int, ...], dtype: np.dtype, bits: int, is_constant: bool
) -> Grid | None:
    """Returns the quantization parameters, or `None` for a tensor that is not quantized."""
    quantization = tensor.quantization
    if quantization is None or dtype.kind not in "iu":
        return None
    scales = to_list(quantization.scale)
    if not scales:
        return None
    zero_points = to_list(quantization.zeroPoint) or [0]
    require(len(zero_points) in (1, len(scales)), f"there are {len(scales)} scales but {len(zero_points)} zero points")
    if bits >= 32 and min(scales) <= 0:
        # The device never reads the scale of a bias, and converters let it underflow.
        scales = np.maximum(scales, np.finfo(np.float32).tiny).tolist()
    if len(scales) == 1:
        axis, scale, zero_point = None, np.array(scales[0], np.float32), np.array(zero_points[0])
    else:
        axis = 0 if len(shape) == 1 else quantization.quantizedDimension
        matches_shape = 0 <= axis < len(shape) and shape[axis] == len(scales)
        require(matches_shape, f"there are {len(scales)} scales along axis {axis}, but the shape is {shape}")
        scale, zero_point = np.array(scales, np.float32), np.array(zero_points)
    make_grid = make_constant_grid if is_constant else Grid.of
    return make_grid(scale, zero_point, bits, axis, dtype.kind == "i")


def _read_data(buffer: memoryview, shape: tuple[int, ...], dtype: np.dtype, bits: int) -> np.ndarray:
    """Returns the values of a constant. They are a view of `buffer` unless they are misaligned or int4."""
    byte_count = (math.prod(shape) * bits + 7) // 8
    require(len(buffer) >= byte_count, f"shape {shape} takes {byte_count} bytes, but the file holds {len(buffer)}")
    values = np.require(np.frombuffer(buffer[:byte_count], dtype), requirements="A")
    return np.asarray(unpack_int4(values, shape)) if bits == 4 else values.reshape(shape)


def read_tensor(model: schema.ModelT, tensor: schema.TensorT) -> Tensor:
    """Returns `tensor` with its data and quantization parameters, or raises if the device cannot use it."""
    shape = tuple(to_list(tensor.shape))
    type_name = TYPE_NAMES.get(tensor.type, str(tensor.type))
    if type_name == "FLOAT16" and not tensor.isVariable and get_buffer(model, tensor.buffer):
        # A float model may store its weights as float16. The device never computes with that type.
        require(min(shape, default=0) >= 0 and tensor.sparsity is None, "float16 weights must be dense, with a shape")
        weights = _read_data(get_buffer(model, tensor.buffer), shape, np.dtype(np.float16), 16)
        return Tensor(decode_text(tensor.name), shape, DTYPES["FLOAT32"], data=weights.astype(np.float32))
    is_int4 = type_name == "INT4"
    require(is_int4 or type_name in DTYPES, f"the type is {type_name}, which the device's integer kernels do not take")
    require(min(shape, default=0) >= 0, f"the shape is {shape}; every length must be known")
    require(tensor.sparsity is None, "the data is stored sparse, which the device cannot read")
    dtype = DTYPES["INT8" if is_int4 else type_name]
    bits = 4 if is_int4 else 8 * dtype.itemsize

    buffer = get_buffer(model, tensor.buffer)
    is_constant = bool(buffer) and not tensor.isVariable
    qparams = _read_qparams(tensor, shape, dtype, bits, is_constant)
    require(qparams or not is_int4, "an int4 tensor must have a scale")
    is_per_channel = qparams is not None and qparams.axis is not None
    require(not (tensor.isVariable and is_per_channel), "a variable with a scale per channel is not supported")

    data = _read_data(buffer, shape, dtype, bits) if is_constant else None
    shape_signature = None if tensor.shapeSignature is None else tuple(to_list(tensor.shapeSignature))
    return Tensor(decode_text(tensor.name), shape, dtype, qparams, data, tensor.isVariable, shape_signature)
