import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heliajax import Grid, HeliajaxError
from heliajax.formats.dumps import Names, read_dump, reader
from heliajax.graph import Graph, Node, Tensor
from tests.support.boards import CHAIN_NAMES, build_chain_graph

OUTPUTS = {2: [-128, 127, 5, -6]}
INPUTS_AND_OUTPUTS = {0: [12, -7, 100, 3, 44, -90], **OUTPUTS}
TABLE = "sample,input_0[0],input_0[1],input_0[2],output_0[0],output_0[1]\n0,12,-7,100,-128,127\n1,3,44,-90,5,-6\n"
# `{}` is a counter that changes from line to line.
LOG_PREFIXES = [
    "[Thu Oct 01 12:01:02.{} 2026] ",
    "2026-10-01 12:01:02.{}\t",
    "2026-10-01T12:01:02.{}Z ",
    "12:00:01.{} -> ",
    "[00:00:01.{},000] <inf> app: ",
    "<info> app: ",
    "I ({}) main: ",
    "00> ",
    "[   1.{}] ",
    "[INFO] ",
    "> ",
    "main.c:{}: ",
]
PREFIXES_WITHOUT_TERMINATOR = ["INFO sensor ", "1696161662.{} ", "uart0|{}|", "* "]


def flatten_dump(dump):
    return {index: values.ravel().tolist() for index, values in dump.tensors}


def add_prefix(prefix, lines):
    return "\n".join(prefix.format(98 + number) + line for number, line in enumerate(lines))


@pytest.fixture
def read_file(tmp_path):
    def write_and_read(content, name="board.log", graph=None, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_dump(graph or build_chain_graph(), tmp_path / name, **options)

    return write_and_read


@pytest.mark.parametrize(
    "text",
    [
        "-128,127\n5,-6",
        "-128 127 5 -6\r\n",
        "-128\r127\r5\r-6\r",
        "\ufeff-128;127\n5;-6\n\n",
        "\u2212128\t+127\n\uff15.0\t-6e0",
        "-128,0;127,0\n5,0;-6,0",
        "```\n[[-128, 127],\n [5, -6]]\n```",
        "array([[-128,  127],\n       [   5,   -6]], dtype=int8)",
        "const int8_t y[4] = {\n  -128, 127, // first\n  5, -6 /* second */\n};",
        "Boot 1.2.3\narena: 2048\nScores: -128, 127\ntook: 17\nScores: 5, -6\n",
        "Hello, world\nScores: -128, 127\nScores: 5, -6\n",
        "Input shape: 1, 3\nOutput dims: 1 2\nScores: -128, 127\nScores: 5, -6\n",
        "rst:0x1 (RESET),boot:0x13\nI (60) boot:  0 nvs  WiFi data 01 02 00009000 00006000\noutput_0: -128 127 5 -6",
        "y0,y1\n-128,127\n5,-6\nGrand Total,121",
        "scores -128 127\nscores 5 -6",
        "output_0: -128,\ncycles: 99\n127\nChecking output_0 again\noutput_0 = 5, -6 (12 ms)",
        "Output 0: -128, 127\nOutput 0: 5, -6.",
        "Call:0 (1x2): -128 127\nCall:0 (1x2): 5 -6",
        "tensor_2\n-128\n127\n5\n-6",
        "0 output_0: -128\n127\n1 output_0: 5\n-6",
        "\x1b[0m[00:00:01.000,000] <inf> app: output_0: -128\x1b[0m\n[00:00:01.001,000] <inf> app: 127 5 -6",
        "[   9.998] output_0: -128\n[1000.001] 127 5 -6",
        "\x00\x00output_0: 0x80, 0x7F, 0x5, 0xfffffffa",
        "0x20000000 <y>:\t0x80\t0x7f\n0x20000002 <y+2>:\t0x05\t0xfa",
        "index,value\n0,-128\n1,127\n2,5\n3,-6",
        "Details,Values\nindex,value\n,codes\n0,-128\n1,127\n2,5\n3,-6\nTotal,-2",
        ",0,1\n0,-128,127\n1,5,-6",
        "yes,no\n-128,127\n5,-6",
        "sep=;\ny1;note;y0\n127;ok;-128\n;;\n-6;fine;5",
        "| output_0[0] | output_0[1] |\n|---|---|\n| -128 | 127 |\n| 5 | -6 |",
    ],
)
def test_text_layouts_give_the_same_outputs(read_file, text):
    assert flatten_dump(read_file(text)) == OUTPUTS


@pytest.mark.parametrize("prefix", LOG_PREFIXES + PREFIXES_WITHOUT_TERMINATOR)
def test_prefix_shared_with_a_labelled_line_is_removed(read_file, prefix):
    lines = ["Booting", "output_0: -128", "cycles: 99", " 127", "output_0:", "5 -6", "done"]
    dump = read_file(add_prefix(prefix, lines))
    assert (flatten_dump(dump), dump.skipped) == (OUTPUTS, [])


@pytest.mark.parametrize("prefix", LOG_PREFIXES)
@pytest.mark.parametrize(
    "lines",
    [
        ["-128 127", "5", "-6"],
        ["arena: 2048", "-128", "127", "5", "-6"],
        ["Booting", "Scores: -128, 127", "took: 17", "Scores: 5, -6"],
        ["y[1] = 127", "y[0] = -128", "y[0] = 5", "y[1] = -6"],
        ["yes,no", "-128,127", "5,-6"],
    ],
)
def test_prefix_is_removed_from_a_log_without_labels(read_file, prefix, lines):
    assert flatten_dump(read_file(add_prefix(prefix, lines))) == OUTPUTS


@pytest.mark.parametrize(
    "text",
    [
        "output[0] = -128\noutput[1] = 127\noutput[0] = 5\noutput[1] = -6",
        "output[1] = 127\noutput[0] = -128\noutput[0] = 5\noutput[1] = -6",
        "output[2] = 127\noutput[1] = -128\noutput[2] = -6\noutput[1] = 5",
        "output[1][1] = -6\noutput[0][1] = 127\noutput[1][0] = 5\noutput[0][0] = -128",
        "output[1, 1] = -6, output[0, 1] = 127, output[1, 0] = 5, output[0, 0] = -128",
        "output_0:\n[1] = 127\n[0] = -128\noutput_0:\n1: -6\n0: 5",
        "output[1]: 5 -6\noutput[0]: -128 127",
        "output[2]: 5 -6\noutput[0]: -128 127",
        "output_0[2] = {-128,\n127};\noutput_0[2] = {5, -6};",
        "y[3] = -6\ny[0] = -128\ny[2] = 5\ny[1] = 127",
        "class 1: 127\nclass 0: -128\nclass 1: -6\nclass 0: 5",
        "0x2000000a: 0x05 0xfa\n0x20000008: 0x80 0x7f",
        "1203: -128 127\n1250: 5 -6",
        "index,value\n3,-6\n0,-128\n2,5\n1,127",
        "index,value\n1,127\n0,-128\n0,5\n1,-6",
        "sample,element,output_0\n1,1,-6\n0,1,127\n1,0,5\n0,0,-128",
        "sample,y0,y1\n1,5,-6\n0,-128,127",
    ],
)
def test_printed_indices_determine_the_order(read_file, text):
    assert flatten_dump(read_file(text)) == OUTPUTS


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        TABLE.encode("utf-16"),
        ("Messung f\xfcr Gerät 7\n\n" + TABLE.upper().replace(",", ";")).encode("latin-1"),
        "output_0_1,output_0_0,input_0\n127,-128,12 -7 100\n-6,5,3 44 -90",
        "input_0,output_0\n12,-128\n-7,127\n100,5\n3,-6\n44,\n-90,",
        "input_0,12,-7,100\noutput_0,-128,127\ninput_0,3,44,-90\noutput_0,5,-6",
        "sample,tensor,v0,v1,v2\n0,input_0,12,-7,100\n0,output_0,-128,127,\n1,input_0,3,44,-90\n1,output_0,5,-6,",
        "input: 12 -7 100 output: -128 127\ninput: 3 44 -90 output: 5 -6",
        "input: 12 -7 100\nScores: -128 127\ninput: 3 44 -90\nScores: 5 -6",
        '{"input_0": [[12, -7, 100], [3, 44, -90]], "output_0": [[-128, 127], [5, -6]]}',
    ],
)
def test_labels_in_text_identify_the_tensors(read_file, content):
    assert flatten_dump(read_file(content, "board.csv")) == INPUTS_AND_OUTPUTS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("Hello\n", "no list of numbers"),
        ("1, 2, 3", "3 values in lines 1 to 1.*has 2"),
        ("boot\noutput_0: 1, 2x, 3, 4", "line 2: '2x'"),
        ("1,n/a\n3,4", "line 1: 'n/a'"),
        ("[1, 2, ..., 3, 4]", r"'\.\.\.'"),
        ("0.25, 0.75", "0.25 is not a whole number"),
        ("1, 200", "200 is outside.*--notation unsigned"),
        ("80 7f 05 fa", "--notation hex"),
        ("10 05", "--notation hex"),
        ("0x10, 5", "hexadecimal among decimal"),
        ("0x100, 0x5", "does not fit in int8"),
        ("1.000, 5", "thousands"),
        ("got: 1, 2\nwant: 3, 4", "lines 1 and 2 both fit"),
        ("I (1) main: got: 1, 2\nI (2) main: want: 3, 4", "lines 1 and 2 both fit"),
        ("output_1: 1, 2", "'output_1' names no"),
        ("output[0] = 1\noutput[0] = 2", "lines 1 to 1: .*missing or repeated"),
        ("output[0] = 1\noutput[1] = 2\noutput[1] = 3", "lines 3 to 3: .*missing or repeated"),
        ("output[0] = 1\noutput[2] = 2", "lines 1 to 2: .*gap"),
        ("output[4] = 1\noutput[5] = 2", "lines 1 to 2: .*gap"),
        ("0x100: 1\n0x104: 2", "lines 1 to 2: .*gap"),
        ("index,value\n0,1\n2,2", "index column skips 1"),
        ("index,value\n0,1\n1,2\n1,3\n2,4", "index column repeats 1"),
        ("y0,y2\n1,2", "index 2 in place of 1"),
        ("y0,y0\n1,2", "index 0 in place of 1"),
        ("yes,no\n1,2\n(128),5", r"line 3: '\(128\)'"),
        ("yes,no\n1,2\n3,6-", "line 3: '6-'"),
        (TABLE.replace("12", "#DIV/0!", 1), "line 2: '#DIV/0!'"),
        (TABLE.replace("-7", ""), "line 2: a cell .* is empty"),
        (TABLE + "2,1,2,3,4,5,6", "line 4 has 7 cells"),
    ],
)
def test_corrupted_or_ambiguous_text_is_rejected_with_the_cause(read_file, text, message):
    with pytest.raises(HeliajaxError, match=f"board.log: .*{message}"):
        read_file(text)


def test_unsigned_and_hexadecimal_notations_give_signed_values(read_file):
    assert flatten_dump(read_file("128 127 5 250", notation="unsigned")) == OUTPUTS
    assert flatten_dump(read_file("0000: 80 7f\n0002: 05 FA", notation="hex")) == OUTPUTS
    for text in ("00 80 34 12", "8000 1234", "ffff8000 00001234", "0x102: 1234\n0x100: 8000"):
        dump = read_file(text, graph=build_chain_graph(bits=16), notation="hex")
        assert flatten_dump(dump) == {2: [-32768, 0x1234]}


@pytest.mark.parametrize(
    ("text", "line_number"),
    [
        ("dense: 1, 2,\n3, 4\noutput_0: -128, 127, 5, -6\nms: 3", 1),
        ("output_0: -128, 127, 5, -6\ndense 1 2 3 4", 2),
        ("output_0: -128, 127, 5, -6\ndense[0] = 1\ndense[1] = 2\ndense[2] = 3\ndense[3] = 4", 2),
        ("dense,output_0\n1,-128\n2,127\n3,5\n4,-6", 2),
    ],
)
def test_list_under_a_misspelled_label_is_reported(read_file, text, line_number):
    dump = read_file(text)
    assert flatten_dump(dump) == OUTPUTS
    [skipped] = dump.skipped
    assert skipped.description.endswith(f": line {line_number}: 4 numbers under 'dense', which names no tensor")


def test_labelled_values_mixed_with_prose_are_reported(read_file):
    dump = read_file("output_0: 2 bytes, 1 sample\noutput_0: -128 127 5 -6\ntensor_1: 1 ok 2 ok 3 ok 4 ok")
    assert flatten_dump(dump) == OUTPUTS
    [skipped] = dump.skipped
    assert skipped.description.endswith("line 3: numbers after 'tensor_1', mixed with other text")


def test_printed_floats_are_restored_only_if_their_digits_identify_one_value(read_file):
    tensors = Tensor("q", (1, 2), np.dtype("int8"), Grid.of(1 / 256, -128)), Tensor("y", (1, 2), np.dtype("float32"))
    graph = Graph(tensors, (Node("dequantize", (0,), (1,)),), (0,), (1,))
    assert flatten_dump(read_file("0.003906, 0.996094", graph=graph)) == {1: [1 / 256, 255 / 256]}
    assert flatten_dump(read_file("0x3b800000 0x3f000000", graph=graph)) == {1: [1 / 256, 0.5]}
    assert flatten_dump(read_file("0.004500, 0.5", graph=graph)) == {1: [np.float32(0.0045), 0.5]}
    with pytest.raises(HeliajaxError, match="too few digits"):
        read_file("0.01, 0.99", graph=graph)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(*[st.integers(-32768, 32767)] * 2), min_size=1, max_size=4),
    st.sampled_from([",", ", ", " ", "\t", ";", "\n"]),
    st.sampled_from(["{}", "[{}]", "output_0: {}", "Call:0 = {{{}}};", "Result: {}"]),
)
def test_printed_values_round_trip(tmp_path_factory, rows, separator, template):
    path = tmp_path_factory.getbasetemp() / "printed.txt"
    if separator == "\n" and template.startswith("Result"):
        separator = " "
    path.write_text("\n".join(template.format(separator.join(map(str, row))) for row in rows))
    assert flatten_dump(read_dump(build_chain_graph(bits=16), path)) == {2: [value for row in rows for value in row]}


def test_raw_files_are_little_endian_samples_labelled_by_file_name_or_key(read_file, tmp_path):
    graph = build_chain_graph()
    assert flatten_dump(read_file(b"\x00\x80\x34\x12", "y.BIN", build_chain_graph(bits=16))) == {2: [-32768, 0x1234]}
    assert flatten_dump(read_file(b"\x01\x02\xff", "input_0.bin")) == {0: [1, 2, -1]}
    assert flatten_dump(read_dump(graph, {CHAIN_NAMES[1]: tmp_path / "y.BIN"})) == {1: [0, -128, 0x34, 0x12]}
    (tmp_path / "y.BIN").rename(tmp_path / "output_0.raw")
    assert flatten_dump(read_dump(graph, tmp_path)) == {0: [1, 2, -1], 2: [0, -128, 0x34, 0x12]}
    with pytest.raises(HeliajaxError, match="3 values, but one sample"):
        read_file(b"abc", "y.bin")


def test_every_file_in_a_directory_is_read_or_reported(tmp_path):
    (tmp_path / "output_0.out").write_text("-128 127 5 -6")
    (tmp_path / "firmware.elf").write_bytes(b"\x7fELF")
    dump = read_dump(build_chain_graph(), tmp_path)
    assert flatten_dump(dump) == OUTPUTS
    assert ["firmware.elf" in skipped.description for skipped in dump.skipped] == [True]


@pytest.mark.parametrize(("shape", "sample_count"), [((1, 2), 1), ((2,), 1), ((3, 2), 3), ((3, 1, 2), 3)])
def test_sample_axis_of_an_array_is_optional(shape, sample_count):
    [(_, values)] = read_dump(build_chain_graph(), {"output_0": np.zeros(shape, np.int8), "labels": [1]}).tensors
    assert values.shape == (sample_count, 1, 2)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"output_0": np.zeros((2, 3), np.int8)}, r"output_0: the shape is \(2, 3\)"),
        ({"output_0": np.zeros((0, 2), np.int8)}, "0 values"),
        ({"output_0": np.zeros((1, 2), np.float32)}, "float32, but the tensor is int8"),
        ({"Call:1": np.zeros((1, 2), np.int8)}, "did you mean 'Call:0'"),
        ({"output_0": np.array([{}])}, "pickled"),
    ],
)
def test_invalid_arrays_are_rejected(read_file, arrays, message):
    np.savez(buffer := io.BytesIO(), **arrays)
    with pytest.raises(HeliajaxError, match=message):
        read_file(buffer.getvalue(), "dump.npz")


def test_files_above_the_size_limit_are_rejected(tmp_path):
    for name, limit in {"big.log": reader.MAX_TEXT_BYTES, "big.bin": reader.MAX_RAW_BYTES}.items():
        with (tmp_path / name).open("wb") as file:
            file.truncate(limit + 1)
        with pytest.raises(HeliajaxError, match=f"limit of {limit >> 20} MiB"):
            read_dump(build_chain_graph(), tmp_path / name)


def test_tensor_whose_name_looks_like_a_numbered_label_keeps_that_name():
    names = Names(build_chain_graph(("input_1", "output_0", "y")))
    assert (names.get_index("input_1"), names.get_index("input_0")) == (0, 0)
    assert names.get_index("output_0", ["output_0"]) == 2
    assert names.keys == {0: "input_0", 1: "tensor_1", 2: "y"}
