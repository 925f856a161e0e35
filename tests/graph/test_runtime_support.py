"""`load` accepts and refuses what each runtime does, and training for a runtime gives that runtime's integers."""

import warnings
from pathlib import Path

import numpy as np
import pytest
from flax import nnx

import heliajax as hj
from heliajax import Grid, HeliajaxError, Target
from heliajax.graph import Graph, Node, Tensor
from heliajax.ops import OPERATORS
from heliajax.quant.runtimes import CURRENT_RUNTIMES, RUNTIMES

FIRMWARE = Path(__file__).parents[1] / "data" / "firmware"


def make_tensor(shape=(1, 4), bits=8, scale=0.05, zero_point=0, is_constant=False, signed=True):
    grid = Grid.of(scale, zero_point, bits, signed=signed)
    return Tensor("", shape, grid.dtype, grid, np.ones(shape, grid.dtype) if is_constant else None)


def encode_operator(op, *tensors, **attributes):
    """Returns the file of one operator, whose output is the last of `tensors`."""
    *operand_indices, output_index = range(len(tensors))
    defaults = {name: value for name, value in OPERATORS[op].attribute_defaults.items() if name != "out"}
    node = Node(op, tuple(operand_indices), (output_index,), defaults | attributes)
    input_indices = tuple(index for index in operand_indices if not tensors[index].constant)
    return hj.Model(Graph(tensors, (node,), input_indices, (output_index,))).to_bytes()


INT8, INT16, RANK_5 = make_tensor(), make_tensor(bits=16), make_tensor((1, 2, 2, 2, 2))
BOOLEANS = Tensor("", (1, 4), np.dtype(bool))
UINT8 = make_tensor(scale=1 / 256, signed=False)
TFLM_AND_RT = {"tflm", "helia_rt"}
HELIA = {"helia_rt", "helia_aot"}


@pytest.mark.parametrize(
    ("op", "tensors", "attributes", "accepting", "reason"),
    [
        ("hard_swish", [INT16, INT16], {}, HELIA, "has no int16 kernel"),
        ("less", [INT16, INT16, BOOLEANS], {}, HELIA, "has no int16 kernel"),
        ("equal", [INT16, INT16, BOOLEANS], {}, set(CURRENT_RUNTIMES), None),
        ("reduce_max", [INT16, make_tensor((1,), 16)], {"axis": (1,)}, HELIA, "has no int16 kernel"),
        ("argmax", [INT16, Tensor("", (1,), np.dtype(np.int32))], {}, {"helia_aot"}, "has no int16 kernel"),
        ("sqrt", [INT8, INT8], {}, {"helia_aot"}, "has no kernel"),
        ("softmax", [UINT8, UINT8], {}, set(), "has no uint8 kernel"),
        ("elu", [INT8, INT8], {}, TFLM_AND_RT, "has no kernel"),
        ("prelu", [INT16, make_tensor(is_constant=True), INT16], {}, TFLM_AND_RT, "has no int16 kernel"),
        ("requantize", [INT8, INT16], {}, TFLM_AND_RT, "cannot requantize int8 to int16"),
        ("requantize", [INT8, UINT8], {}, set(CURRENT_RUNTIMES), None),
        ("fully_connected", [INT8, make_tensor((4, 4), 4, is_constant=True), INT8], {}, TFLM_AND_RT, ".* int4 weights"),
        ("add", [RANK_5, RANK_5, RANK_5], {}, TFLM_AND_RT, "takes at most 4 axes"),
        ("pack", [INT8, INT8, make_tensor((2, 1, 4), scale=0.1)], {"axis": 0}, TFLM_AND_RT, "requires one scale"),
    ],
)
def test_load_refuses_what_the_runtime_refuses(op, tensors, attributes, accepting, reason):
    model_bytes = encode_operator(op, *tensors, **attributes)
    for runtime in CURRENT_RUNTIMES:
        target = Target(runtime=runtime)
        if runtime in accepting:
            with warnings.catch_warnings(action="ignore", category=hj.DefectWarning):
                model = hj.load(model_bytes, target=target)
            output = model(*(np.ones((1, *tensor.shape), tensor.dtype) for tensor in model.inputs))
            assert output.dtype == tensors[-1].dtype
            continue
        with pytest.raises(HeliajaxError, match=f"{op}: {target.record.title} {reason}") as error:
            hj.load(model_bytes, target=target)
        assert {name for name in CURRENT_RUNTIMES if repr(name) in str(error.value)} == accepting


def test_records_name_only_operators_and_types_that_exist():
    for record in RUNTIMES.values():
        support = record.operators
        assert support.missing | support.max_rank_4 | support.same_qparams <= OPERATORS.keys()
        assert all("int16" not in OPERATORS[name].dtypes for name in support.added_int16)
        assert all(set(dtypes) <= set(OPERATORS[name].dtypes) for name, dtypes in support.missing_dtypes.items())


def test_tflm_refuses_exactly_the_kernels_that_only_litert_has():
    support = RUNTIMES["tflm"].operators
    refused = {name: OPERATORS[name].dtypes for name in support.missing} | dict(support.missing_dtypes)
    assert refused == {name: operator.litert_dtypes for name, operator in OPERATORS.items() if operator.litert_dtypes}


@pytest.mark.filterwarnings("ignore::heliajax.DefectWarning")
@pytest.mark.parametrize(
    ("name", "rounding"), [("lstm_gate_saturation_s8", "double"), ("network_int4_single_rounding_1d", "single")]
)
def test_only_current_tflm_equals_recorded_firmware(name, rounding):
    with np.load(FIRMWARE / f"{name}.npz") as recording:
        inputs, expected = recording["inputs"], recording["firmware_outputs"]
    for runtime in ("tflm", "tflm_2026_10"):
        model = hj.load(FIRMWARE / f"{name}.tflite", target=Target(rounding, runtime=runtime))
        assert np.array_equal(model(inputs), expected) == (runtime == "tflm")


def test_module_model_and_imported_model_agree_on_each_runtime():
    x = np.random.default_rng(0).normal(size=(256, 6, 8)).astype(np.float32) * 3
    outputs = {}
    for runtime in CURRENT_RUNTIMES:
        target = Target(runtime=runtime)
        linear = hj.nn.Linear(8, 8, activation="relu6", rngs=nnx.Rngs(0))
        layers = hj.nn.HardSwish(), linear, hj.nn.Mean(axis=1), hj.nn.Tanh()
        network = nnx.Sequential(hj.nn.Quantize(target=target), *layers)
        hj.nn.calibrate(network, x)
        network.eval()
        model = hj.load(hj.convert(network, x[:1]).to_bytes(), target=target)
        outputs[runtime] = model(model.inputs[0].quantize(x))
        for module in (network, hj.nn.from_model(model)):
            np.testing.assert_array_equal(nnx.jit(lambda module, x: module(x).codes)(module, x), outputs[runtime])
    assert len({output.tobytes() for output in outputs.values()}) == len(CURRENT_RUNTIMES)


def test_int16_hard_swish_of_a_file_can_be_fine_tuned():
    model = hj.load(encode_operator("hard_swish", make_tensor(bits=16, scale=2e-4), make_tensor(bits=16, scale=1e-4)))
    x = np.float32([[-2.5, -1, 0.5, 3]])
    np.testing.assert_array_equal(hj.nn.from_model(model)(x).codes, model(model.inputs[0].quantize(x)))


# In float32, 0.65 / 0.1 is below 6.5, and 0.65 * (1 / 0.1) equals it.
@pytest.mark.parametrize(("target", "expected"), [(Target(), 7), (Target(core="m4"), 6), (Target(runtime="tflm"), 6)])
def test_quantize_operator_of_a_file_follows_the_target(target, expected):
    floats = Tensor("", (1, 1), np.dtype(np.float32))
    graph = Graph((floats, make_tensor((1, 1), scale=0.1)), (Node("quantize", (0,), (1,), {}),), (0,), (1,))
    model = hj.load(hj.Model(graph).to_bytes(), target=target)
    x = np.float32([[0.65]])
    module = hj.nn.from_model(model)
    assert model(x).item() == module(x).codes.item() == hj.convert(module, x)(x).item() == expected


def test_convert_rejects_an_input_that_is_quantized_for_another_target():
    class Sum(nnx.Module):
        def __init__(self):
            self.first = hj.nn.Quantize(target=Target(runtime="tflm"), range=(-1, 1))
            self.second = hj.nn.Quantize(range=(-1, 1))
            self.add = hj.nn.Add(range=(-2, 2))

        def __call__(self, a, b):
            return self.add(self.first(a), self.second(b))

    module, x = Sum(), np.float32([[0.5]])
    module.eval()
    with pytest.raises(HeliajaxError, match="pass target= to every Quantize"):
        hj.convert(module, x, x)


def test_imported_relu6_requantizes_on_helia_aot():
    model_bytes = encode_operator("relu6", make_tensor(scale=0.1), make_tensor(scale=0.05, zero_point=-128))
    model = hj.load(model_bytes, target=Target(runtime="helia_aot"))
    x = np.float32([[-1, 0.5, 3, 9]])
    module = hj.nn.from_model(model)
    codes = model.inputs[0].quantize(x)
    for output in (model(codes), module(x).codes, hj.convert(module, x)(codes)):
        assert output.tolist() == [[-128, -118, -68, -8]]
