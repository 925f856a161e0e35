"""`Target` resolves the defaults of its runtime, and reads every form in which a target was stored."""

import pickle
from dataclasses import asdict, astuple, replace
from typing import get_args

import pytest

from heliajax import HeliajaxError, Target
from heliajax.cli import options
from heliajax.quant.runtimes import RUNTIMES, Multipliers, Rounding, RuntimeName
from heliajax.quant.target import Core

# pickle.dumps(Target("single", "m4"), 0) of release 0.1.0.
PICKLE_WITHOUT_RUNTIME = (
    b"ccopy_reg\n_reconstructor\np0\n(cheliajax.quant.target\nTarget\np1\nc__builtin__\nobject\np2\n"
    b"Ntp3\nRp4\n(dp5\nVrounding\np6\nVsingle\np7\nsVcore\np8\nVm4\np9\nsVmultipliers\np10\nVfloat64\np11"
    b"\nsb."
)


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (Target(), ("double", "m55", "float64", "helia_rt")),
        (Target("single", "m4"), ("single", "m4", "float64", "helia_rt")),
        (Target(runtime="helia_aot"), ("double", "m55", "float64", "helia_aot")),
        (Target(runtime="tflm"), ("single", "m55", "float64", "tflm")),
        (Target(runtime="tflm", rounding="double", multipliers="float32"), ("double", "m55", "float32", "tflm")),
        (Target(core="reference"), ("double", "reference", "float64", "tflm_2026_10")),
        (Target(core="reference", runtime="tflm"), ("single", "reference", "float64", "tflm")),
        (replace(Target(), core="reference"), ("double", "reference", "float64", "tflm_2026_10")),
        (replace(Target(runtime="tflm"), core="m4"), ("single", "m4", "float64", "tflm")),
        (Target("double", "m4", "float32").with_runtime("tflm"), ("single", "m4", "float64", "tflm")),
        (Target(core="reference").with_runtime("helia_rt"), ("double", "m55", "float64", "helia_rt")),
    ],
)
def test_fields_are_resolved_and_survive_storage(target, expected):
    assert astuple(target) == expected
    for restored in (pickle.loads(pickle.dumps(target)), Target.from_fields(asdict(target)), Target(*expected)):
        assert (restored, hash(restored)) == (target, hash(target))


def test_stored_target_without_runtime_is_upstream_of_october_2026():
    expected = Target("single", "m4", runtime="tflm_2026_10")
    assert pickle.loads(PICKLE_WITHOUT_RUNTIME) == expected
    assert Target.from_fields({"rounding": "single", "core": "m4", "multipliers": "float64"}) == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"runtime": "heliaRT"}, "runtime is 'heliaRT'; it must be one of 'helia_rt'"),
        ({"runtime": ["tflm"]}, "runtime is"),
        ({"rounding": ""}, "rounding is ''"),
        ({"runtime": "helia_aot", "core": "reference"}, "has no reference kernels"),
        ({"board": "m55"}, "must be a dictionary of rounding, core"),
        (None, "target is None"),
    ],
)
def test_invalid_fields_are_rejected(values, message):
    with pytest.raises(HeliajaxError, match=message):
        Target.from_fields(values)


def test_command_line_offers_the_choices_of_target():
    choices = options.RuntimeChoice, options.RoundingChoice, options.CoreChoice, options.MultipliersChoice
    assert choices == (RuntimeName, Rounding, Core, Multipliers)
    assert set(RUNTIMES) == set(get_args(RuntimeName))
