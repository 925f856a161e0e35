"""What each runtime's status of a defect means for `load`, `validate`, `repair` and `convert`."""

import numpy as np
import pytest

import heliajax as hj
from heliajax.device.defects import DEFECTS
from heliajax.device.repair import repair_converted_graph
from heliajax.quant.runtimes import RUNTIMES
from tests.support.defective_layers import EXAMPLES


def make_model(defect_id, runtime):
    return hj.Model(EXAMPLES[defect_id][0], hj.Target(runtime=runtime))


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_runtime_records_name_known_defects_once(runtime):
    record = RUNTIMES[runtime]
    assert record.fixed_defects.keys() | record.absent_defects <= {defect.id for defect in DEFECTS}
    assert record.absent_defects.isdisjoint(record.fixed_defects)


@pytest.mark.parametrize(
    ("defect_id", "runtime", "status", "fixed_in", "verdict"),
    [
        ("T1", "helia_rt", "fixed", "heliaCORE 7.38.1", "passed"),
        ("T1", "tflm", "fixed", "CMSIS-NN 9a88efe", "passed"),
        ("T1", "tflm_2026_10", "present", None, "failed"),
        ("T11", "helia_rt", "present", None, "failed"),
        ("T12", "helia_rt", "present", None, "passed"),
    ],
)
def test_only_a_certain_defect_of_the_targets_release_fails_validation(defect_id, runtime, status, fixed_in, verdict):
    model = make_model(defect_id, runtime)
    x = np.ones((2, *model.inputs[0].shape), np.int8)
    result = hj.validate(model, {"input_0": x}, against=model, max_error=0, saturation_samples=0)
    assert [(finding.defect, finding.status, finding.fixed_in) for finding in result.defects] == [
        (defect_id, status, fixed_in)
    ]
    assert result.verdict == verdict


def test_warning_about_a_fixed_defect_names_the_release():
    with pytest.warns(hj.DefectWarning, match=r"(?s)older releases of the runtime.*only before heliaCORE 7\.38\.1"):
        hj.load(make_model("T1", "helia_rt").to_bytes())


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_conversion_rewrites_a_fixed_defect(runtime):
    graph = repair_converted_graph(EXAMPLES["T1"][0], hj.Target(runtime=runtime))
    assert [node.op for node in graph.nodes] == ["pad", "conv_2d"]


def test_conversion_rejects_what_only_older_releases_get_wrong():
    with pytest.raises(hj.HeliajaxError, match=r"\(P9\); only before heliaCORE 7\.45\.0"):
        repair_converted_graph(EXAMPLES["P9"][0], hj.Target())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("defect_id", ["R1", "R6", "R14"])
def test_defects_of_the_interpreters_do_not_apply_to_helia_aot(defect_id):
    model = make_model(defect_id, "helia_aot")
    assert model.defects == []
    assert repair_converted_graph(model.graph, model.target) is model.graph
