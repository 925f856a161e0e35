"""One record per runtime: its defaults, the variants of its kernels, and the operators that it accepts.

The records of heliaRT and heliaAOT come from reading their sources. Other code branches on the fields of a record,
never on the runtime's name.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

RuntimeName = Literal["helia_rt", "helia_aot", "tflm", "tflm_2026_10"]
Rounding = Literal["double", "single"]
Multipliers = Literal["float64", "float32"]


@dataclass(frozen=True, kw_only=True)
class KernelVariants:
    """The formulas on which the runtimes disagree.

    Attributes:
        saturates_lstm_terms: Whether an LSTM gate saturates its recurrent term to int16 before the addition.
        rounds_int4_tail_twice: Whether Helium's predicated requantization rounds twice in a single-rounding build.
        narrows_after_rounding: Whether the requantization of int64 accumulators narrows to int32 after rounding.
        saturates_helium_shift: Whether the left shift of Helium's single rounding saturates instead of wrapping.
        widens_int16_accumulators: Whether a 16x8 convolution with no bias, and a 16x8 fully connected layer with an
            int32 bias, use int64 accumulators.
        division: int8 DIV. `"unchecked"` can shift by 32 bits or more, `"checked"` gives 0 there, and
            `"capped"` also normalizes the dividend by at most 30 bits.
        quantizes_by_reciprocal: Whether QUANTIZE on Helium multiplies floats by the reciprocal of the scale.
        normalizes_int16_comparison: Whether an int16 comparison requantizes relative to the larger input scale.
        precomputes_in_float64: Whether a compiler derives the activation limits, the parameters of int16 hard swish,
            and the tables of int8 logistic, tanh, hard swish and RSQRT and of int16 softmax, in float64.
        rescales_relu6: Whether RELU6 requantizes to the output's scale.
        rounds_mean_multiplier: Whether MEAN rounds to nearest when it divides its multiplier by the element count.
        interpolates_int16_rsqrt: Whether int16 RSQRT interpolates a table of 513 entries.
        has_tablefree_sqrt: Whether int16 SQRT is `arm_sqrt_s16_tablefree`.
        resizes_exactly: Whether RESIZE_BILINEAR interpolates at exact rational positions.
    """

    saturates_lstm_terms: bool = False
    rounds_int4_tail_twice: bool = False
    narrows_after_rounding: bool = False
    saturates_helium_shift: bool = False
    widens_int16_accumulators: bool = False
    division: Literal["unchecked", "checked", "capped"] = "checked"
    quantizes_by_reciprocal: bool = False
    normalizes_int16_comparison: bool = False
    precomputes_in_float64: bool = False
    rescales_relu6: bool = False
    rounds_mean_multiplier: bool = False
    interpolates_int16_rsqrt: bool = False
    has_tablefree_sqrt: bool = False
    resizes_exactly: bool = False


@dataclass(frozen=True, kw_only=True)
class OperatorSupport:
    """How the operators of a runtime differ from the `dtypes` and `max_rank` of `heliajax.ops.OPERATORS`.

    Attributes:
        added_int16: The operators that also take int16.
        missing: The operators that have no kernel for any type that heliajax computes.
        missing_dtypes: The types of the data operand that have no kernel, by operator.
        max_rank_4: The operators whose tensors may have at most 4 axes.
        same_qparams: The operators whose quantized tensors must all have one scale and zero point.
        has_int4: Whether weights may be int4.
        requantizes_between_widths: Whether QUANTIZE converts between integer types of different widths.
        has_asymmetric_svdf_state: Whether the state of SVDF may have a zero point.
    """

    added_int16: frozenset[str] = frozenset()
    missing: frozenset[str] = frozenset()
    missing_dtypes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    max_rank_4: frozenset[str] = frozenset()
    same_qparams: frozenset[str] = frozenset()
    has_int4: bool = True
    requantizes_between_widths: bool = True
    has_asymmetric_svdf_state: bool = True


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """Everything in which one runtime differs from the others.

    Attributes:
        title: The name in messages.
        release: The release that the record describes.
        library: The kernel library that the runtime dispatches to.
        rounding: The rounding of its default build.
        multipliers: The precision in which it derives multipliers.
        variants: The formulas of its kernels.
        operators: The operators and types that it accepts.
        keeps_lstm_state: Whether the library's LSTM keeps its state from one invocation to the next.
        is_compiler: Whether it generates calls of the library's kernels ahead of time, instead of interpreting a file.
        fixed_defects: By id, the release that fixed each defect that only older releases have.
        absent_defects: The ids of the defects that it never had, or whose layers it refuses. It has all others.
    """

    title: str
    release: str
    library: Literal["cmsis_nn", "helia_core"]
    rounding: Rounding = "double"
    multipliers: Multipliers = "float64"
    variants: KernelVariants
    operators: OperatorSupport
    keeps_lstm_state: bool
    is_compiler: bool = False
    fixed_defects: Mapping[str, str] = field(default_factory=dict)
    absent_defects: frozenset[str] = frozenset()


def _split_names(names: str) -> frozenset[str]:
    return frozenset(names.split())


_TFLM_OPERATORS = OperatorSupport(
    added_int16=_split_names("equal not_equal"),
    missing=_split_names("reduce_any scatter_nd sqrt tile"),
    missing_dtypes={"softmax": ("uint8",)},
)

_HELIA_INT16_OPERATORS = _split_names(
    "equal not_equal greater greater_equal less less_equal hard_swish reduce_max reduce_min gather gather_nd fill"
)
_BLOCK_REARRANGEMENTS = _split_names("space_to_depth depth_to_space space_to_batch_nd batch_to_space_nd")

# heliaAOT evaluates int32 and int64 shape arithmetic when it compiles, so those types are not listed as missing.
_HELIA_AOT_OPERATORS = OperatorSupport(
    added_int16=_HELIA_INT16_OPERATORS
    | _BLOCK_REARRANGEMENTS
    | _split_names("argmax argmin mirror_pad resize_bilinear scatter_nd"),
    missing=_split_names(
        "add_n broadcast_args cast cumsum div dynamic_slice elu embedding_lookup l2_normalization log_softmax"
    ),
    missing_dtypes={
        **dict.fromkeys(_BLOCK_REARRANGEMENTS, ("float32",)),
        **dict.fromkeys(("dynamic_update_slice", "mirror_pad", "scatter_nd", "select"), ("float32",)),
        **dict.fromkeys(("broadcast_to", "tile"), ("uint8", "bool", "float32")),
        **dict.fromkeys(("reshape", "squeeze"), ("uint8", "bool")),
        **dict.fromkeys(("concatenate", "slice", "strided_slice"), ("bool",)),
        **dict.fromkeys(("dequantize", "softmax"), ("uint8",)),
        "prelu": ("int16",),
        "unidirectional_sequence_lstm": ("int16",),
        "zeros_like": ("int8",),
    },
    max_rank_4=_split_names(
        "add sub mul squared_difference maximum minimum batch_matmul mean sum reduce_max reduce_min"
        " pad padv2 slice strided_slice transpose"
    ),
    same_qparams=_split_names("batch_to_space_nd space_to_batch_nd fill pack unpack"),
    has_int4=False,
    requantizes_between_widths=False,
    has_asymmetric_svdf_state=False,
)


def _index_fixes(project: str, ids_by_release: Mapping[str, str]) -> dict[str, str]:
    """Returns the name of the release by defect id. The ids are those of `heliajax.device.defects`."""
    return {defect_id: f"{project} {release}" for release, ids in ids_by_release.items() for defect_id in ids.split()}


_HELIA_CORE_FIXES = _index_fixes(
    "heliaCORE",
    {
        "7.30.0": "T3 P4 P5 P10 P11 P12",
        "7.32.0": "P15",
        "7.37.0": "T10 P1",
        "7.38.1": "T1 T2",
        "7.40.0": "P6 P7",
        "7.43.0": "P16",
        "7.44.1": "T7 P2",
        "7.45.0": "T13 P8 P9",
    },
)
_HELIA_RT_FIXES = _index_fixes(
    "heliaRT", {"1.18.0": "R5 R9 R11 R12 R17", "1.19.0": "R2", "1.21.2": "R15", "2.1.0": "R3 R4", "2.2.0": "R6"}
)
_CMSIS_NN_FIXES = _index_fixes(
    "CMSIS-NN",
    {
        "4a8f5b5": "P12",
        "9e1b476": "P10",
        "1e95c84": "P4",
        "d76d311": "T5 T13",
        "9a88efe": "T1 T2",
        "41bcbfa": "T11",
        "346be27": "P8 P9",
        "ece8aa0": "P15 P16",
        "e38c73a": "T10 P6",
        "6e70a22": "P1",
        "ffb047c": "P7",
        "752dd5e": "P11",
        "e33aae8": "T7 P2",
    },
)
# heliaAOT refuses int4 weights and weight zero points, and has none of the interpreters' code.
_HELIA_AOT_ABSENT_DEFECTS = _split_names("T2 T3 T11 T12 T13 P1") | {f"R{number}" for number in range(1, 18)}

RUNTIMES: dict[RuntimeName, Runtime] = {
    "helia_rt": Runtime(
        title="heliaRT",
        release="2.5.0 with heliaCORE 7.47",
        library="helia_core",
        variants=KernelVariants(quantizes_by_reciprocal=True, normalizes_int16_comparison=True),
        operators=replace(_TFLM_OPERATORS, added_int16=_HELIA_INT16_OPERATORS | {"zeros_like"}),
        fixed_defects=_HELIA_CORE_FIXES | _HELIA_RT_FIXES,
        keeps_lstm_state=True,
    ),
    "helia_aot": Runtime(
        title="heliaAOT",
        release="1.1.0 with heliaCORE 7.47",
        library="helia_core",
        variants=KernelVariants(
            widens_int16_accumulators=True,
            quantizes_by_reciprocal=True,
            precomputes_in_float64=True,
            rescales_relu6=True,
            rounds_mean_multiplier=True,
            interpolates_int16_rsqrt=True,
            has_tablefree_sqrt=True,
            resizes_exactly=True,
        ),
        operators=_HELIA_AOT_OPERATORS,
        is_compiler=True,
        fixed_defects={
            key: release for key, release in _HELIA_CORE_FIXES.items() if key not in _HELIA_AOT_ABSENT_DEFECTS
        },
        absent_defects=_HELIA_AOT_ABSENT_DEFECTS,
        keeps_lstm_state=True,
    ),
    "tflm": Runtime(
        title="TFLite Micro",
        release="0afb624 (2026-12-17) with CMSIS-NN 773c0ca",
        library="cmsis_nn",
        rounding="single",
        variants=KernelVariants(
            saturates_lstm_terms=True, narrows_after_rounding=True, saturates_helium_shift=True, division="capped"
        ),
        operators=_TFLM_OPERATORS,
        fixed_defects=_CMSIS_NN_FIXES | {"R15": "TFLite Micro f157c0d"},
        keeps_lstm_state=False,
    ),
    # The `tflite-micro` package has these reference kernels. LiteRT's define the operators that it lacks.
    "tflm_2026_10": Runtime(
        title="TFLite Micro of October 2026",
        release="2026-10-23 with CMSIS-NN 99f736a",
        library="cmsis_nn",
        variants=KernelVariants(rounds_int4_tail_twice=True, division="unchecked"),
        operators=OperatorSupport(),
        absent_defects=frozenset({"T13"}),  # `rounds_int4_tail_twice` reproduces it.
        keeps_lstm_state=False,
    ),
}
"""Every runtime, by the name that `Target` takes."""

CURRENT_RUNTIMES: tuple[RuntimeName, ...] = ("helia_rt", "helia_aot", "tflm")
"""The runtimes whose record describes their newest release."""
