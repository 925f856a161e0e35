import re

import numpy as np

import heliajax as hj
from tests.support.tflite_micro import assert_same, run_tflite_micro


def test_quickstart_is_accurate_and_matches_tflite_micro(load_example, capsys):
    load_example("quickstart", run_name="__main__")
    stdout = capsys.readouterr().out
    accuracy_percent = float(re.search(r"digits: ([\d.]+)%", stdout)[1])
    assert accuracy_percent >= 97
    assert ": 0 of 4500" in stdout

    model = hj.load("out/quickstart/model.tflite")
    with np.load("out/quickstart/golden.npz") as golden:
        assert_same(golden["output_0"], run_tflite_micro(model, golden["input_0"]))
