"""`hj.repair`, and the warning that recommends it."""

import warnings

import pytest

import heliajax as hj
from tests.support.defective_layers import EXAMPLES, make_data_movement_graph
from tests.support.tflite_micro import assert_same, draw_random_inputs, run_tflite_micro

pytestmark = pytest.mark.filterwarnings("error::heliajax.errors.DefectWarning")


@pytest.fixture
def path(tmp_path):
    hj.Model(EXAMPLES["T1"][0]).save(tmp_path / "row.tflite")
    return tmp_path / "row.tflite"


def test_load_warns_at_the_callers_line_of_the_defects_on_its_target(path):
    with pytest.warns(
        hj.DefectWarning, match=r"(?s)row\.tflite.*y: a strided int8 .*\(T1\).*heliajax\.repair"
    ) as caught:
        model = hj.load(path)
    assert [warning.filename for warning in caught] == [__file__]
    assert [(finding.node, finding.defect, finding.repairable) for finding in model.defects] == [("y", "T1", True)]
    assert hj.load(path, target=hj.Target(core="m4")).defects == []


def test_repaired_file_loads_without_warning_and_gives_the_same_integers(path):
    model, repaired, unresolved = hj.repair(path)
    assert ([finding.defect for finding in repaired], unresolved) == (["T1"], [])
    reloaded = hj.load(model.to_bytes())
    inputs = draw_random_inputs(reloaded, 4)
    assert_same(reloaded(*inputs), run_tflite_micro(reloaded, *inputs, data=path.read_bytes()))
    assert hj.repair(reloaded).model.to_bytes() == model.to_bytes()


def test_model_keeps_its_target_and_is_repaired_for_every_core(path):
    target = hj.Target("single", "m4")
    result = hj.repair(hj.load(path, target=target))
    assert (result.model.target, [finding.defect for finding in result.mended]) == (target, ["T1"])


def test_space_to_batch_that_stores_a_batch_of_one_is_rejected():
    graph = make_data_movement_graph("space_to_batch_nd", [(1, 8, 3)], (1, 4, 3), block=(2,), margins=((0, 0),))
    with pytest.raises(hj.HeliajaxError, match=r"the result has shape \(2, 4, 3\)"):
        hj.repair(hj.Model(graph).to_bytes())


def test_defect_without_a_rewrite_is_named_and_repair_is_not_advised():
    data = hj.Model(EXAMPLES["P9"][0]).to_bytes()
    assert [(finding.defect, finding.repairable, finding.data_dependent) for finding in hj.repair(data).left] == [
        ("P9", False, True)
    ]
    with warnings.catch_warnings(record=True, action="always") as caught:
        hj.load(data)
    assert ["repair" in str(warning.message) for warning in caught] == [False]
