"""The dispatch predicates, the selected kernels and the hints."""

import itertools

import jax
import numpy as np
import pytest

from heliajax import HeliajaxError, Target, kernels
from heliajax.kernels import Layer, route


def make_conv(depth=8, size=(3, 3), outputs=8, image=(9, 9), groups=1, **geometry):
    return Layer((1, *image, depth), (outputs, *size, depth // groups), **geometry)


def make_row_conv(width=16, taps=3, depth=8, **geometry):
    return make_conv(depth, (1, taps), image=(1, width), **geometry)


def make_depthwise(depth=64, size=(3, 3), multiplier=1, image=(9, 9), batch=1, **geometry):
    return Layer((batch, *image, depth), (1, *size, depth * multiplier), **geometry)


# For each predicate: layers at its limits, and layers that each break one of its stated conditions.
PREDICATE_CASES = {
    "is_convolve_1x1": (
        [make_conv(size=(1, 1)), make_conv(size=(1, 1), stride=(2, 2))],
        [
            make_conv(size=(1, 2)),
            *(make_conv(size=(1, 1), **k) for k in ({"padding": (0, 1)}, {"dilation": (2, 1)}, {"groups": 2})),
        ],
    ),
    "is_convolve_1x1_fast": ([make_conv()], [make_conv(stride=(1, 2)), make_conv(stride=(2, 1))]),
    "is_convolve_1_x_n": (
        [make_row_conv(), make_row_conv(depth=2, stride=(1, 2)), make_row_conv(dilation=(2, 1))],
        [make_row_conv(depth=6), make_row_conv(dilation=(1, 2)), make_row_conv(groups=2), make_conv(size=(1, 3))],
    ),
    "convolve_1_x_n_s8_padding_supported": (
        [
            make_row_conv(stride=(1, 2)),
            make_row_conv(2, 5, padding="SAME"),
            make_row_conv(padding=(0, 2), output_shape=(1, 1, 16, 8)),
        ],
        [make_row_conv(padding=(1, 0), output_shape=(1, 1, 14, 8)), make_row_conv(output_shape=(1, 2, 14, 8))],
    ),
    "convolve_1_x_n_padding_supported": (
        [
            make_row_conv(),
            make_row_conv(padding="SAME"),
            make_row_conv(taps=4, padding="SAME"),
            make_row_conv(taps=5, stride=(1, 2), padding="SAME"),
        ],
        [
            make_row_conv(stride=(1, 2)),
            make_row_conv(2, 5, padding="SAME"),
            make_row_conv(padding=(0, 2), output_shape=(1, 1, 16, 8)),
            make_row_conv(padding=(0, 3)),
            make_row_conv(padding=(1, 0)),
            make_row_conv(3, 3, stride=(1, 3), padding=(0, 1), output_shape=(1, 1, 1, 8)),
        ],
    ),
    "is_convolve_s8_small_cin": (
        [make_conv(1), make_conv(3, (4, 4)), make_conv(2, (3, 8), stride=(2, 2))],
        [
            make_conv(4),
            make_conv(3, (1, 6)),
            make_conv(1, (7, 7)),
            make_conv(3, outputs=6),
            make_conv(3, outputs=0),
            make_conv(2, groups=2),
            make_conv(1, dilation=(2, 1)),
        ],
    ),
    "is_convolve_s8_3x3_c16_s1": (
        [make_conv(16, outputs=5, padding="SAME")],
        [
            make_conv(15),
            make_conv(16, (3, 1)),
            make_conv(16, stride=(1, 2)),
            make_conv(16, dilation=(2, 1)),
            make_conv(16, groups=2),
        ],
    ),
    "convolve_s8_groups_invalid": (
        [make_conv(groups=2, outputs=3), Layer((1, 9, 9, 7), (6, 3, 3, 2))],
        [make_conv(groups=2), Layer((1, 9, 9, 7), (5, 3, 3, 0)), Layer((1, 9, 9, 7), (5, 3, 3, 8))],
    ),
    "dw_conv_opt_dilation_supported": (
        [make_depthwise(stride=(2, 2)), make_row_conv(dilation=(1, 4))],
        [
            make_depthwise(dilation=(1, 2)),
            make_row_conv(dilation=(2, 2)),
            make_row_conv(dilation=(1, 2), stride=(1, 2)),
            make_row_conv(dilation=(1, 2), padding=(1, 0)),
        ],
    ),
    "use_fast_dw_conv_s16_function": (
        [make_depthwise(size=(1, 511), image=(1, 600)), make_depthwise(batch=2)],
        [make_depthwise(size=(1, 512), image=(1, 600)), make_depthwise(multiplier=2), make_depthwise(dilation=(2, 2))],
    ),
    "depthwise_conv_s8_planar_candidate": (
        [make_depthwise(32)],
        [make_depthwise(33), make_depthwise(8, stride=(2, 1))],
    ),
}


@pytest.mark.parametrize("name", PREDICATE_CASES)
def test_predicate_matches_documented_conditions(name):
    for expected, layers in zip((True, False), PREDICATE_CASES[name], strict=True):
        for layer in layers:
            assert getattr(kernels, name)(layer) is expected, layer


def test_upscaled_input_fails_both_direct_convolution_predicates():
    assert not kernels.is_convolve_s8_small_cin(make_conv(1), upscaled=True)
    assert not kernels.is_convolve_s8_3x3_c16_s1(make_conv(16), upscaled=True)


def test_padded_columns_are_those_whose_window_leaves_the_input():
    for width, taps, stride, padding, outputs in itertools.product(
        range(6), range(1, 6), (1, 2, 3), range(5), range(1, 7)
    ):
        starts = [j * stride - padding for j in range(outputs)]
        layer = make_row_conv(width, taps, stride=(1, stride), padding=(0, padding), output_shape=(1, 1, outputs, 8))
        expected = sum(s < 0 for s in starts), sum(s >= 0 and s + taps > width for s in starts)
        assert kernels.convolve_1_x_n_padded_columns(layer) == expected


def test_predicate_is_python_bool_under_jit_and_vmap():
    def is_pointwise(x):
        return 1 if kernels.is_convolve_1x1(Layer(x.shape, [4, 1, 1, np.int64(8)])) else 0

    assert jax.jit(jax.vmap(is_pointwise))(np.zeros((2, 1, 3, 3, 8))).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("kind", "layer", "precision", "core", "expected"),
    [
        ("conv", make_conv(size=(1, 1)), "s8", "m4", "arm_convolve_1x1_s8_fast"),
        ("conv", make_conv(size=(1, 1), stride=(2, 2)), "s4", "m55", "arm_convolve_1x1_s4"),
        ("conv", make_conv(size=(1, 1)), "s16", "m55", "arm_convolve_s16"),
        ("conv", make_conv(size=(1, 1)), "s8", "reference", "TFLite Micro reference"),
        ("conv", make_row_conv(stride=(1, 2)), "s8", "m55", "arm_convolve_1_x_n_s8"),
        ("conv", make_row_conv(), "s8", "m4", "arm_convolve_s8"),
        ("conv", make_row_conv(), "s4", "m55", "arm_convolve_1_x_n_s4"),
        ("conv", make_row_conv(depth=6), "s4", "m55", "arm_convolve_even_s4"),
        ("conv", make_conv(3), "s4", "m55", "arm_convolve_s4"),
        ("conv", make_conv(3), "s8", "m55", "arm_convolve_s8"),
        ("conv", make_conv(16), "s8", "m55", "arm_convolve_s8"),
        ("depthwise", make_depthwise(), "s8", "m55", "arm_depthwise_conv_s8_opt"),
        (
            "depthwise",
            make_depthwise(8),
            "s8",
            "m55",
            "arm_depthwise_conv_s8_opt",
        ),
        ("depthwise", make_depthwise(), "s8", "m4", "arm_depthwise_conv_3x3_s8"),
        ("depthwise", make_depthwise(size=(5, 5)), "s8", "m4", "arm_depthwise_conv_s8_opt"),
        ("depthwise", make_depthwise(size=(5, 5)), "s8", "portable", "arm_depthwise_conv_s8"),
        ("depthwise", make_depthwise(batch=2), "s8", "m55", "arm_depthwise_conv_s8"),
        ("depthwise", make_depthwise(1, multiplier=6), "s8", "m55", "arm_convolve_s8"),
        ("depthwise", make_depthwise(1, multiplier=6), "s8", "m4", "arm_depthwise_conv_s8"),
        ("depthwise", make_depthwise(), "s4", "m4", "arm_depthwise_conv_s4_opt"),
        ("depthwise", make_depthwise(dilation=(2, 2)), "s4", "m55", "arm_depthwise_conv_s4"),
        ("depthwise", make_depthwise(), "s16", "m55", "arm_depthwise_conv_s16"),
        ("transpose_conv", make_conv(16, stride=(2, 2)), "s8", "m55", "arm_transpose_conv_s8"),
        ("transpose_conv", make_conv(17, stride=(2, 2), image=(1, 1)), "s8", "m55", "arm_convolve_s8"),
        ("transpose_conv", make_conv(17, stride=(1, 3)), "s8", "m55", "arm_transpose_conv_s8"),
        ("transpose_conv", make_conv(), "s16", "m55", "TFLite Micro reference"),
        ("fully_connected", Layer((1, 8), (3, 8)), "s8", "m55", "arm_fully_connected_s8"),
        ("fully_connected", Layer((1, 5, 8), (3, 8)), "s8", "m55", "arm_convolve_1x1_s8_fast"),
        ("fully_connected", Layer((1, 5, 8), (3, 8), output_shape=(5, 3)), "s8", "m55", "arm_fully_connected_s8"),
        ("fully_connected", Layer((1, 5, 8), (3, 8)), "s16", "m55", "arm_fully_connected_s16"),
    ],
)
def test_route_matches_upstream_dispatch(kind, layer, precision, core, expected):
    assert str(route(kind, layer, precision=precision, target=Target(core=core, runtime="tflm"))) == expected


# The kernels of heliaRT, heliaAOT and TFLite Micro on the Cortex-M55, without the prefix of their family.
@pytest.mark.parametrize(
    ("kind", "layer", "precision", "expected"),
    [
        ("conv", make_conv(16, (1, 1)), "s8", "1x1_s8_short_k 1x1_s8_short_k 1x1_s8_fast"),
        ("conv", make_conv(17, (1, 1)), "s8", "1x1_s8_fast 1x1_s8_fast 1x1_s8_fast"),
        ("conv", make_conv(16, (1, 1), image=(1, 7)), "s8", "1x1_s8_short_k 1x1_s8_fast 1x1_s8_fast"),
        ("conv", make_conv(3), "s8", "s8_small_cin s8_small_cin s8"),
        ("conv", make_conv(16), "s8", "s8_3x3_c16_s1 s8_3x3_c16_s1 s8"),
        ("conv", make_conv(16, image=(3, 3)), "s8", "1x1_out_s8 1x1_out_s8 s8"),
        ("conv", make_row_conv(padding=(0, 2), output_shape=(1, 1, 16, 8)), "s8", "1_x_n_s8 1_x_n_s8 s8"),
        ("conv", make_conv(9, (1, 1)), "s16", "1x1_s16_ns_np_nd 1x1_s16_ns_np_nd s16"),
        ("conv", make_conv(8, (1, 1)), "s16", "1x1_s16_ns_np_nd s16_fast_small_kernel s16"),
        ("conv", make_conv(groups=8), "s16", "s16_group_ch_mult_1 s16_group_ch_mult_1 s16"),
        ("depthwise", make_depthwise(), "s8", "s8_opt_3x3_c64_s1 s8_opt_3x3_c64_s1 s8_opt"),
        ("depthwise", make_depthwise(20), "s8", "s8_opt_3x3 s8_opt_3x3 s8_opt"),
        ("depthwise", make_depthwise(18), "s8", "s8_opt s8_opt_channelwise s8_opt"),
        ("depthwise", make_depthwise(8, image=(10, 10)), "s8", "s8_opt s8_opt_planar s8_opt"),
        ("depthwise", make_depthwise(64, (1, 3), image=(1, 32), dilation=(1, 4)), "s8", "s8_opt s8_opt_channelwise s8"),
        ("depthwise", make_depthwise(), "s16", "fast_s16 fast_s16 s16"),
    ],
)
def test_route_depends_on_the_runtime(kind, layer, precision, expected):
    prefix = {"conv": "arm_convolve_", "depthwise": "arm_depthwise_conv_"}[kind]
    targets = [Target(runtime=runtime) for runtime in ("helia_rt", "helia_aot", "tflm")]
    selected = [route(kind, layer, precision=precision, target=target).kernel for target in targets]
    assert selected == [prefix + suffix for suffix in expected.split()]


@pytest.mark.parametrize(
    ("runtime", "kernel"),
    [
        ("helia_rt", "arm_convolve_even_s4"),
        ("tflm", "arm_convolve_1_x_n_s4"),
        ("tflm_2026_10", "arm_convolve_1_x_n_s4"),
    ],
)
def test_int4_row_that_leaves_input_unused_depends_on_the_library(runtime, kernel):
    assert route("conv", make_row_conv(stride=(1, 2)), precision="s4", target=Target(runtime=runtime)).kernel == kernel


def test_int16_transpose_convolution_has_a_kernel_in_helia_core():
    assert route("transpose_conv", make_conv(), precision="s16").kernel == "arm_transpose_conv_s16"


def test_per_channel_scales_choose_the_fully_connected_kernel():
    selected = route("fully_connected", Layer((1, 8), (3, 8)), per_channel=True)
    assert selected.kernel == "arm_fully_connected_per_channel_s8"


@pytest.mark.parametrize(
    ("kind", "layer", "expected"),
    [
        ("conv", make_row_conv(depth=7), ["use 8 input channels instead of 7 to reach arm_convolve_1_x_n_s8"]),
        ("conv", make_conv(15), ["use 16 input channels instead of 15 to reach arm_convolve_s8_3x3_c16_s1"]),
        ("conv", make_conv(3, outputs=10), ["use 12 output channels instead of 10 to reach arm_convolve_s8_small_cin"]),
        (
            "conv",
            make_conv(size=(3, 1), image=(9, 1)),
            ["put the long axis along the width to reach arm_convolve_1_x_n_s8"],
        ),
        ("conv", make_conv(size=(1, 1), padding=(1, 1)), ["drop the padding to reach arm_convolve_1x1_s8_short_k"]),
        ("conv", make_conv(size=(1, 1)), []),
        ("conv", make_conv(64), []),
        ("conv", make_conv(64, (5, 5), image=(2, 2), stride=(2, 2), output_shape=(1, 1, 1, 8)), []),
        (
            "depthwise",
            make_depthwise(multiplier=2),
            ["use channel multiplier 1 to reach arm_depthwise_conv_s8_opt_3x3_c64_s1"],
        ),
        (
            "depthwise",
            make_depthwise(dilation=(2, 2)),
            ["use dilation 1 to reach arm_depthwise_conv_s8_opt_3x3_c64_s1"],
        ),
        ("depthwise", make_depthwise(batch=2), ["use batch size 1 to reach arm_depthwise_conv_s8_opt_3x3_c64_s1"]),
        ("transpose_conv", make_conv(16), ["use 17 input channels instead of 16 to reach arm_convolve_s8"]),
        (
            "fully_connected",
            Layer((1, 5, 7), (3, 7)),
            ["use 8 input channels instead of 7 to reach arm_convolve_1x1_s8_fast"],
        ),
    ],
)
def test_hints_name_the_nearest_change(kind, layer, expected):
    assert [str(hint) for hint in route(kind, layer).hints] == expected


def test_every_hinted_layer_selects_the_hinted_kernel():
    shapes = itertools.product(
        (1, 2, 3, 15, 33), [(1, 1), (1, 3), (3, 1), (3, 3)], [(1, 1), (2, 2)], [(1, 1), (1, 2)], (1, 6)
    )
    count = 0
    for (depth, size, stride, dilation, channel_factor), precision, core in itertools.product(
        shapes, ("s4", "s8", "s16"), ("m55", "m4")
    ):
        geometry = {"image": [1 if k == 1 else 12 for k in size], "stride": stride, "dilation": dilation}
        options = {"precision": precision, "target": Target(core=core)}
        for kind, make_layer in {"conv": make_conv, "depthwise": make_depthwise}.items():
            for hint in route(kind, make_layer(depth, size, channel_factor, **geometry), **options).hints:
                selected = route(kind, hint.layer, **options)
                assert hint.kernel in (selected.kernel, selected.fast_path)
                count += 1
    assert count > 500


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: route("pool", make_conv()), "kind is 'pool'"),
        (lambda: route("conv", make_conv(), precision="f32"), "precision is 'f32'"),
        (lambda: route("conv", make_conv(groups=2, outputs=3)), "cannot be grouped"),
        (lambda: route("conv", make_conv(stride=(0, 1))), "stride is"),
        (lambda: route("depthwise", make_conv()), r"it must be \(1, KH, KW"),
        (lambda: route("transpose_conv", make_conv(), precision="s4"), "no int4 transpose convolution"),
        (lambda: route("transpose_conv", make_conv(stride=2)), "stride is"),
        (lambda: Layer((1, -1), (2, 2)), "input_shape is"),
    ],
)
def test_invalid_layers_are_rejected(call, message):
    with pytest.raises(HeliajaxError, match=message):
        call()
