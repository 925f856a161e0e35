import numpy as np
import pytest

import heliajax as hj
from heliajax.tools.validation import class_names
from heliajax.tools.validation.class_names import read_class_names
from tests.support.classifier import build_classifier, draw_samples, run_command, run_command_json

NAMES = ["cat", "sea lion", "émeu"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "classes.txt"


@pytest.mark.parametrize(
    "text",
    [
        "cat\nsea lion\némeu",
        "\ufeffcat \r\n\r\n sea lion\r\némeu\r\n\r\n",
        "# classes\ncat\rsea lion\rémeu\r",
        "cat, sea lion, émeu\n",
        "cat;sea lion;émeu",
        "cat\tsea lion\témeu",
        '"cat",\n"sea lion",\n"émeu"\n',
        "Class name\ncat\nsea lion\némeu",
        "0 cat\n1 sea lion\n2 émeu",
        "2: émeu\n0: cat\n1: sea lion",
        "1. cat\n2. sea lion\n3. émeu",
        "Animals;\nid;name\n0;cat\n2;émeu\n1;sea lion\n;\n",
        ",0\n0.0,cat\n1.0,sea\u00a0lion\n2.0,émeu",
        "cat,0\nsea lion,1\némeu,2",
        'index,mid,display_name\n0,/m/a,cat\n1,/m/b,"sea lion"\n2,/m/c,émeu',
        '["cat", "sea lion", "\\u00e9meu"]',
        '{"1": "sea lion", "0": "cat", "2": "émeu"}',
        '{"émeu": 2, "cat": 0, "sea lion": 1}',
    ],
)
def test_file_formats_give_the_same_names(path, text):
    path.write_bytes(text.encode())
    assert read_class_names(path, 3) == NAMES


@pytest.mark.parametrize(
    "names",
    [
        ["tench, Tinca tinca", "goldfish", "hen, chicken"],
        ["2", "0", "1"],
        ["1 euro", "2 euro", "3 euro"],
        ["10 km", "30 km", "stop"],
        ["label", "name", "class"],
        ["[noise]", "#", "yes"],
    ],
)
def test_names_that_resemble_syntax_are_kept(path, names):
    path.write_text("\n".join(names))
    assert read_class_names(path, 3) == names


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"\n", "no class names"),
        ("\n".join(NAMES).encode("cp1252"), "byte 13 is not UTF-8"),
        ("\n".join(NAMES).encode("utf-16"), "save the class names as UTF-8"),
        (b"background\na\nb\nc", "4 names for 3 classes, from 'background'"),
        (b"0,a\n1,b\n1,c", "each class index exactly once"),
        (b"0,a,x\n1,b,y\n2,c,z", "exactly one must have the header name"),
        (b"0,a\n1,\n2,c", "must have 2 cells"),
        (b'{"a": 0, "b": 5, "c": 1}', "must map the class indices"),
        (b'["a", 1, 2]', "only strings"),
        (b'["a", ', "cannot parse"),
    ],
)
def test_ambiguous_or_invalid_file_is_rejected(path, contents, message):
    path.write_bytes(contents)
    with pytest.raises(hj.HeliajaxError, match=message):
        hj.validate(build_classifier(), draw_samples(), classes=path)


def test_oversized_file_is_rejected(path):
    with path.open("wb") as file:
        file.truncate(class_names.MAX_FILE_BYTES + 1)
    with pytest.raises(hj.HeliajaxError, match="at most 64 MiB"):
        read_class_names(path, 3)


def test_command_takes_a_file_or_a_list(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, labels = draw_samples()
    build_classifier().save("model.tflite")
    np.savez("data.npz", input_0=x, labels=labels)
    path.write_text("\n".join(NAMES), "utf-8")
    arguments = "validate", "model.tflite", "data.npz", "--classes"
    for value in (path.name, ",".join(NAMES), "\n".join(NAMES)):
        assert [score["name"] for score in run_command_json(*arguments, value)["classes"]] == NAMES
    assert "missing.txt: No such file" in run_command(*arguments, "missing.txt").stderr
