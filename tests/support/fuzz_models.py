"""Loads seeded mutations of `.tflite` files: `python -m tests.support.fuzz_models COUNT [FIRST]`.

Each file must load or raise a heliajax error, within the memory limit. A fraction of those that load must save as a
file that loads, and a smaller fraction must run. `generate_mutation(n)` always returns the same file.
"""

import functools
import gc
import random
import struct
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import flatbuffers
import jax
import numpy as np

import heliajax as hj
from heliajax.formats.tflite.schema import BUILTIN_NAMES, schema, to_list
from heliajax.graph import validation as graph_validation
from heliajax.graph.validation import validate_node
from heliajax.ops import OPERATORS
from tests.support.differential import OPERATOR_NAMES, add_recipe_input
from tests.support.graphs import Builder
from tests.support.recipes import RECIPES
from tests.support.resource_limits import limit_cpu_time, limit_memory

EXTRA_MEMORY = 2**30
# A guard that names the file if loading never ends. A file takes milliseconds, so it says nothing about speed.
HANG_TIMEOUT_SECONDS = 300
SAVE_INTERVAL, RUN_INTERVAL, REPORT_INTERVAL = 10, 100, 2500
CONVERTED_DIRECTORY = Path(__file__).parents[1] / "data" / "models" / "converted"
CONVERTED_NAMES = [
    *("conv2d_dilated_s8", "conv2d_grouped_s16", "conv2d_int4_s8", "conv2d_same_s16", "depthwise_int4_s8"),
    *("fc_nobias_rank3_s8", "transpose_conv_s8", "avg_pool_s8", "svdf_s8", "softmax_s16", "mean_s8", "pad_s8"),
    *("resize_bilinear_s8", "add_s8", "streaming_conv_s8"),
]
TARGETS = [hj.Target(), hj.Target(), hj.Target("single", "m55"), hj.Target(core="m4"), hj.Target(core="reference")]
LARGE_INTEGERS = [255, 2**12, 2**15, 2**16, 2**20, 2**22, 2**24, 2**25, 2**30, 2**31 - 1]
INTEGERS = [0, 0, 1, 1, 2, 3, 4, 7, 9, 17, -1, -1, -2, -128, -(2**31), *LARGE_INTEGERS]
FLOATS = [0.0, -1.0, 1.0, 1e-45, 1e-38, 1e-20, 1e-9, 1e9, 1e20, 3e38, float("inf"), float("nan")]
TENSOR_TYPES = ["FLOAT32", "INT32", "UINT8", "INT64", "BOOL", "INT16", "INT8", "INT4"]


def pack_model(model):
    """Returns the file of a `ModelT`. Fields with default values are written too, so they can be changed in place."""
    builder = flatbuffers.Builder(4096)
    builder.ForceDefaults(True)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def find_fields(data):
    """Returns the offset and `struct` format of each scalar in a file, and of the first elements of each vector."""
    formats = {}
    read_scalar, read_vector = flatbuffers.encode.Get, flatbuffers.encode.GetVectorAsNumpy

    def record_scalar(packer, buffer, offset):
        formats[offset] = packer.format
        return read_scalar(packer, buffer, offset)

    def record_vector(dtype, buffer, count, offset):
        # A buffer of bytes is treated as int32, because it may hold axes, sizes or paddings.
        field_format = {"float32": "<f", "int64": "<q"}.get(dtype.name, "<i")
        size = struct.calcsize(field_format)
        offsets = range(offset, offset + count * dtype.itemsize - size + 1, size)
        formats.update(dict.fromkeys(offsets[:8], field_format))
        return read_vector(dtype, buffer, count, offset)

    with mock.patch.multiple(flatbuffers.encode, Get=record_scalar, GetVectorAsNumpy=record_vector):
        schema.ModelT.InitFromPackedBuf(data, 0)
    return list(formats.items())


@functools.cache
def load_seed_file(name, variant):
    """Returns a converter's file, or a small file with the operator `name`, and the file's fields."""
    if name in RECIPES:
        builder, dtypes = Builder(variant), OPERATORS[name].dtypes
        RECIPES[name](builder, add_recipe_input(builder, name, dtypes[variant % len(dtypes)]))
        data = pack_model(schema.ModelT.InitFromPackedBuf(hj.Model(builder.build_graph()).to_bytes(), 0))
    else:
        data = (CONVERTED_DIRECTORY / f"{name}.tflite").read_bytes()
    return data, find_fields(data)


def _write_field(data, offset, field_format, value):
    if field_format == "<f":
        struct.pack_into(field_format, data, offset, value)
    else:
        size = struct.calcsize(field_format)
        data[offset : offset + size] = (value % 256**size).to_bytes(size, "little")


def _mutate_field(data, fields, rng):
    """Changes one value, length or offset."""
    offset, field_format = rng.choice(fields)
    (old,) = struct.unpack_from(field_format, data, offset)
    if field_format == "<f":
        candidates = [*FLOATS, -old]
    else:
        candidates = rng.choice([INTEGERS, [old + 1, old - 1, old + 4, old - 4, 2 * old]])
    _write_field(data, offset, field_format, rng.choice(candidates))


def _mutate_equal_fields(data, fields, rng):
    """Changes all 32-bit fields that hold one value, so that shapes and scales still agree."""
    chosen_offset, chosen_format = rng.choice([field for field in fields if field[1] in ("<i", "<f")])
    old = data[chosen_offset : chosen_offset + 4]
    new = rng.choice(FLOATS if chosen_format == "<f" else [0, 1, *LARGE_INTEGERS])
    for offset, field_format in fields:
        if field_format == chosen_format and data[offset : offset + 4] == old:
            _write_field(data, offset, field_format, new)


def _mutate_bytes(data, fields, rng):
    """Overwrites a few bytes with random ones, and sometimes deletes bytes or truncates the file."""
    offset, count = rng.randrange(len(data)), rng.choice([1, 1, 4, 16])
    data[offset : offset + count] = rng.randbytes(count)[: len(data) - offset]
    if rng.random() < 0.2:
        del data[offset : offset + rng.choice([4, len(data)])]


def _draw_structural_edit(model, subgraph, rng):
    """Returns one edit, as a list of `(table, field name, new value)`."""
    index = rng.randrange(len(subgraph.tensors))
    tensor = subgraph.tensors[index]
    operator = rng.choice(subgraph.operators)
    opcode = rng.choice(model.operatorCodes)
    shape, inputs = to_list(tensor.shape), to_list(operator.inputs)
    axis, slot = rng.randint(0, len(shape)), rng.randint(0, len(inputs))
    element_count = min(int(np.prod(np.array(shape, float))), 4096)
    model.buffers.append(schema.BufferT(np.frombuffer(rng.randbytes(8 * max(element_count, 0)), np.uint8)))
    other_inputs = [input_index for input_index in subgraph.inputs if input_index != index]
    builtin = rng.choice(list(BUILTIN_NAMES))
    edits = [
        [(tensor, "shape", [*shape[:axis], 1, *shape[axis:]])],
        [(tensor, "shape", [length for length in shape if length != 1])],
        [(tensor, "shape", [*shape[:axis], rng.choice(INTEGERS), *shape[axis + 1 :]])],
        [(tensor, "buffer", 0), (subgraph, "inputs", [*other_inputs, index])],
        [(tensor, "buffer", len(model.buffers) - 1), (subgraph, "inputs", other_inputs or [index])],
        [(tensor, "isVariable", not tensor.isVariable)],
        [(tensor, "type", getattr(schema.TensorType, rng.choice(TENSOR_TYPES)))],
        [(tensor, "quantization", rng.choice([None, rng.choice(subgraph.tensors).quantization]))],
        [(operator, "inputs", [*inputs[:slot], *rng.choice([[], [-1], [index]]), *inputs[slot + 1 :]])],
        [(operator, "outputs", rng.choice([[], [index], [index, index]]))],
        [(operator, "builtinOptions", None), (operator, "builtinOptionsType", 0)],
        [(opcode, "builtinCode", builtin), (opcode, "deprecatedBuiltinCode", min(builtin, 127))],
        [(subgraph, "operators", rng.choices(subgraph.operators, k=len(subgraph.operators) + 1))],
        [(subgraph, rng.choice(["inputs", "outputs"]), [*subgraph.inputs, index])],
    ]
    return rng.choice(edits)


def _mutate_structure(data, fields, rng):
    """Changes a rank, a tensor's role, an operand, an operator or its options, which needs the file to be repacked."""
    model = schema.ModelT.InitFromPackedBuf(bytes(data), 0)
    subgraph = rng.choice(model.subgraphs)
    for _ in range(rng.choice([1, 1, 2])):
        for table, name, value in _draw_structural_edit(model, subgraph, rng):
            setattr(table, name, value)
    data[:] = pack_model(model)


def generate_mutation(number):
    """Returns file `number` and the target to load it for. Ten consecutive files share a seed file."""
    rng = random.Random(number)
    seed_names = [*OPERATOR_NAMES, *2 * CONVERTED_NAMES]
    cycle, seed_index = divmod(number // 10, len(seed_names))
    name, variant = seed_names[seed_index], cycle % len(TARGETS)
    seed_data, fields = load_seed_file(name, variant if name in RECIPES else 0)
    data = bytearray(seed_data)
    (mutate,) = rng.choices([_mutate_field, _mutate_equal_fields, _mutate_bytes, _mutate_structure], [10, 3, 3, 4])
    # The other two mutations can move the fields.
    mutation_count = rng.choice([1, 1, 2, 3]) if mutate in (_mutate_field, _mutate_equal_fields) else 1
    for _ in range(mutation_count):
        mutate(data, fields, rng)
    return bytes(data), TARGETS[variant]


def _make_tensor_key(tensor):
    leaves, structure = jax.tree.flatten((tensor.grid, tensor.data))
    return tensor.shape, tensor.dtype, tensor.variable, structure, *(leaf.tobytes() for leaf in leaves)


def cache_node_validation(validate_node):
    """Returns `validate_node` cached by the node's contents. It traces the node, which is most of a load's work."""
    errors = {}

    def validate_cached(graph, node, target):
        tensors = [*graph.get_operands(node), *(graph.tensors[index] for index in node.outputs)]
        tensor_keys = [tensor and _make_tensor_key(tensor) for tensor in tensors]
        key = hash((node.op, len(node.inputs), repr(node.attributes), target, *tensor_keys))
        if key not in errors:
            errors[key] = validate_node(graph, node, target)
        return errors[key]

    return validate_cached


def run_on_zeros(model):
    outputs = jax.tree.leaves(model(*(np.zeros((1, *tensor.shape), tensor.dtype) for tensor in model.inputs)))
    assert [(y.shape[1:], y.dtype) for y in outputs] == [(tensor.shape, tensor.dtype) for tensor in model.outputs]


def check_mutation(number, outcomes):
    data, target = generate_mutation(number)
    try:
        model = hj.load(data, target=target)
    except hj.HeliajaxError:
        outcomes["rejected"] += 1
        return
    outcomes["loaded"] += 1
    if outcomes["loaded"] % SAVE_INTERVAL == 0:
        assert len(hj.load(model.to_bytes(), target=target).graph.nodes) == len(model.graph.nodes)
        outcomes["saved"] += 1
    # A large model within the limits may legitimately need more than EXTRA_MEMORY to run.
    is_small = sum(tensor.nbytes for tensor in model.graph.tensors) < 2**20
    if outcomes["loaded"] % RUN_INTERVAL == 0 and is_small:
        run_on_zeros(model)
        outcomes["ran"] += 1


def print_failure(number, error):
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "site-packages" not in frame.filename]
    locations = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in reversed(frames[-3:])]
    print(f"file {number}: {' < '.join(locations)}: {error!r:.200}", flush=True)


def main(count, first=0):
    """Checks `count` files, and returns the number of failures."""
    warnings.simplefilter("error")
    warnings.simplefilter("ignore", hj.DefectWarning)
    # Start JAX's threads before the memory limit is set.
    run_on_zeros(hj.load(CONVERTED_DIRECTORY / "avg_pool_s8.tflite"))
    limit_memory(EXTRA_MEMORY)
    gc.freeze()
    outcomes = Counter()
    with mock.patch.object(graph_validation, "validate_node", cache_node_validation(validate_node)):
        for checked_count, number in enumerate(range(first, first + count), 1):
            try:
                with limit_cpu_time(HANG_TIMEOUT_SECONDS):
                    check_mutation(number, outcomes)
            except Exception as error:
                outcomes["failed"] += 1
                print_failure(number, error)
            if checked_count % REPORT_INTERVAL == 0 or checked_count == count:
                print(f"{checked_count} files: {dict(outcomes)}", flush=True)
                jax.clear_caches()
    return outcomes["failed"]


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
