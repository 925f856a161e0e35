"""Every model of the corpus against TFLite Micro, and through a load and a save."""

from dataclasses import replace
from pathlib import Path

import pytest

import heliajax as hj
from heliajax.formats.tflite.schema import schema, to_list
from heliajax.runtime.loading import read_graph
from tests.support.graphs import REFERENCE
from tests.support.litert import find_litert_error
from tests.support.tflite_micro import MODELS, assert_same, create_interpreter, draw_random_inputs, run_tflite_micro

KERAS = Path(__file__).parents[1] / "data" / "models" / "keras"
FILES = sorted(
    path for directory in (MODELS / "public", MODELS / "converted", KERAS) for path in directory.glob("*.tflite")
)
FIELD_NAMES = ("arrhythmia", "kws_micronet", "micro_wake_word", "rnnoise", "speaker_id_16x8", "yolo_fastest")
FILES += [MODELS / "field" / f"{name}.tflite" for name in FIELD_NAMES if (MODELS / "field").exists()]
# These are compared in every tensor. The output of the two SVDF models is constant.
TRACED_MODELS = {"kws", "vww", "resnet8", "resnet_large", "anomaly", "keyword_svdf", "keyword_svdf_8bit"}
TRACED_MODELS |= {"attention_layernorm_s8", "multi_io_s8"}

pytestmark = pytest.mark.filterwarnings("ignore::heliajax.DefectWarning")


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_model_and_its_saved_file_match_tflite_micro(path):
    model, data = hj.load(path, target=REFERENCE), path.read_bytes()
    inputs = draw_random_inputs(model, 12 if path.parent.name in ("public", "field") else 64)
    expected = run_tflite_micro(model, *inputs, data=data)
    assert_same(run_tflite_micro(model, *inputs), expected)
    if path.stem not in TRACED_MODELS:
        assert_same(model(*inputs), expected)
    else:
        traced, tflite_micro = model.trace(*inputs), create_interpreter(data, keep_tensors=True)
        assert len(traced) > len(model.graph.nodes)
        for sample in range(len(inputs[0])):
            tflite_micro.reset()
            for index, x in enumerate(inputs):
                tflite_micro.set_input(x[sample], index)
            tflite_micro.invoke()
            for name, values in traced.items():
                assert_same(values[sample], tflite_micro.GetTensor(model.graph.names.index(name), 0)["tensor_data"])
    if model.graph.variables:
        inputs = draw_random_inputs(model, 300)
        expected = run_tflite_micro(model, *inputs, data=data, stream=True)
        assert_same(model.stream(*inputs), expected)
        assert_same(run_tflite_micro(model, *inputs, stream=True), expected)


def read_annotations(data):
    """Returns the names, versions, intermediates, signatures and metadata of a file, read with the schema alone."""
    model = schema.ModelT.InitFromPackedBuf(data, 0)
    main = model.subgraphs[0]
    return {
        "description": model.description or b"",
        "subgraph": main.name or b"",
        "tensors": [t.name or b"" for t in main.tensors if t.type != schema.TensorType.RESOURCE],
        "versions": [
            (max(code.builtinCode, code.deprecatedBuiltinCode), code.version)
            for code in (model.operatorCodes[operator.opcodeIndex] for operator in main.operators)
            if code.builtinCode not in (schema.BuiltinOperator.VAR_HANDLE, schema.BuiltinOperator.CALL_ONCE)
        ],
        "intermediates": [indices for operator in main.operators if (indices := to_list(operator.intermediates))],
        "inputs and outputs": [main.inputs.tolist(), main.outputs.tolist()],
        "metadata": [(entry.name, bytes(model.buffers[entry.buffer].data)) for entry in model.metadata or ()],
        "signatures": [
            (entry.signatureKey, [vars(tensor) for tensor in entry.inputs + entry.outputs])
            for entry in model.signatureDefs or ()
        ],
    }


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_saving_keeps_names_signatures_and_metadata(path):
    graph, _ = read_graph(path)
    saved, original = read_annotations(hj.Model(graph).to_bytes()), read_annotations(path.read_bytes())
    # New constants may follow the file's own tensors.
    del saved["tensors"][len(original["tensors"]) :]
    assert saved == original


# LiteRT corrupts its heap on the int8 state of `keyword_svdf_8bit`.
@pytest.mark.parametrize(
    "path", [path for path in FILES if path.stem != "keyword_svdf_8bit"], ids=lambda path: path.stem
)
def test_litert_runs_saved_file_if_it_runs_original(path):
    error = find_litert_error(path.read_bytes())
    graph, _ = read_graph(path)
    # Without the file's own versions and intermediates, as in an export.
    nodes = tuple(replace(node, version=None, attribute_tensors={}) for node in graph.nodes)
    assert error or not find_litert_error(hj.Model(graph).to_bytes())
    assert error or not find_litert_error(hj.Model(replace(graph, nodes=nodes)).to_bytes())


@pytest.mark.skipif(not (MODELS / "field").exists(), reason="HELIAJAX_MODELS has no field/ directory")
def test_integer_part_before_float_tail_matches_tflite_micro():
    path = MODELS / "field" / "lenet_float_tail.tflite"
    with pytest.raises(hj.HeliajaxError, match=r"load\(..., outputs=\['Xq.1'\]\)"):
        hj.load(path)
    model = hj.load(path, target=REFERENCE, outputs=["Xq.1"])
    (x,) = draw_random_inputs(model, 4)
    tflite_micro = create_interpreter(path.read_bytes(), keep_tensors=True)
    tensor_index = read_graph(path)[0].names.index("Xq.1")
    for sample, actual in zip(x, model(x), strict=True):
        tflite_micro.set_input(sample, 0)
        tflite_micro.invoke()
        assert_same(actual, tflite_micro.GetTensor(tensor_index, 0)["tensor_data"])


REJECTION_PHRASES = {
    "refused/hybrid": ["hybrid model", "full integer quantization", "this is a hybrid operator"],
    "refused/unsupported_op": ["TOPK_V2: the operator is not supported; replace it"],
    "refused/custom_op": ["the custom operator"],
    "float/kws_hybrid": ["hybrid model", *5 * ["conv_2d: this is a hybrid operator"], *4 * ["depthwise_conv_2d: "]],
    "float/kws": ["float model", "from_float", *9 * ["conv_2d: this is a float operator"], "softmax: ", "average_pool"],
    "float/resnet8": ["float model", *9 * [" conv_2d: "], *3 * [" add: "], "fully_connected: ", "softmax: "],
}


@pytest.mark.parametrize("name", [name for name in REJECTION_PHRASES if (MODELS / f"{name}.tflite").exists()])
def test_partly_quantized_model_is_rejected_with_every_unsupported_operator(name):
    with pytest.raises(hj.HeliajaxError, match=f"{name}.tflite") as error:
        hj.load(MODELS / f"{name}.tflite")
    for phrase in REJECTION_PHRASES[name]:
        assert str(error.value).count(phrase) >= REJECTION_PHRASES[name].count(phrase), phrase
