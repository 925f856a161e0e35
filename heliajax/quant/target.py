"""The firmware build whose integers heliajax reproduces."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self, get_args

from heliajax.errors import HeliajaxError, require, require_choice
from heliajax.quant.runtimes import RUNTIMES, KernelVariants, Multipliers, Rounding, Runtime, RuntimeName

Core = Literal["m55", "m4", "portable", "reference"]

_DEFAULT_RUNTIME: RuntimeName = "helia_rt"
# The runtime of the `tflite-micro` package, and of every stored target that names none.
_PACKAGE_RUNTIME: RuntimeName = "tflm_2026_10"


@dataclass(frozen=True, init=False)
class Target:
    """The firmware build whose integers heliajax reproduces.

    A `Target` is an immutable, hashable argument, and is static under `jax.jit`. There is no global setting.

    Args:
        rounding: `"double"`, or `"single"` for firmware built with both `CMSIS_NN_USE_SINGLE_ROUNDING` and
            `TFLITE_SINGLE_ROUNDING`. By default, that of the runtime: single for `"tflm"`, otherwise double.
        core: `"m55"` (Helium), `"m4"` (DSP) or `"portable"` for the device library, or `"reference"` for
            TFLite Micro's reference kernels. Unless `runtime` is `"tflm"`, those are the kernels of the
            `tflite-micro` Python package, and the runtime becomes `"tflm_2026_10"`.
        multipliers: `"float64"`, the default of every runtime, or `"float32"` for older releases, which derive
            some multipliers in single precision.
        runtime: `"helia_rt"` (heliaRT), `"helia_aot"` (heliaAOT), `"tflm"` (upstream TFLite Micro with CMSIS-NN),
            or `"tflm_2026_10"` (upstream until October 2026).

    Raises:
        HeliajaxError: If an argument is not one of the listed strings, or `"helia_aot"` has the reference core.

    Examples:
        >>> import heliajax as hj
        >>> hj.Target(core="m4")
        Target(rounding='double', core='m4', multipliers='float64', runtime='helia_rt')
        >>> tflm = hj.Target(runtime="tflm")
        >>> int(hj.quant.requantize(5, 2**30, -1)), int(hj.quant.requantize(5, 2**30, -1, target=tflm))
        (2, 1)
    """

    rounding: Rounding
    core: Core
    multipliers: Multipliers
    runtime: RuntimeName

    def __init__(
        self,
        rounding: Rounding | None = None,
        core: Core = "m55",
        multipliers: Multipliers | None = None,
        runtime: RuntimeName = _DEFAULT_RUNTIME,
    ) -> None:
        require_choice("runtime", runtime, get_args(RuntimeName))
        require_choice("core", core, get_args(Core))
        if core == "reference":
            runtime = _PACKAGE_RUNTIME if runtime == _DEFAULT_RUNTIME else runtime
            message = f"runtime is {runtime!r}, which has no reference kernels; core must be 'm55', 'm4' or 'portable'"
            require(RUNTIMES[runtime].library == "cmsis_nn", message)
        rounding = RUNTIMES[runtime].rounding if rounding is None else rounding
        multipliers = RUNTIMES[runtime].multipliers if multipliers is None else multipliers
        require_choice("rounding", rounding, get_args(Rounding))
        require_choice("multipliers", multipliers, get_args(Multipliers))
        vars(self).update(rounding=rounding, core=core, multipliers=multipliers, runtime=runtime)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(self.from_fields(state)))

    @classmethod
    def from_fields(cls, values: object) -> Self:
        """Reads a target that was stored as a dictionary, such as the `"target"` of a manifest.

        Args:
            values: The fields by name. Without `"runtime"`, the runtime is `"tflm_2026_10"`.

        Returns:
            The target.

        Raises:
            HeliajaxError: If `values` is not a dictionary of valid fields.
        """
        names = [field.name for field in fields(cls)]
        if not isinstance(values, Mapping) or not values.keys() <= set(names):
            raise HeliajaxError(f"target is {values!r:.200}; it must be a dictionary of {', '.join(names)}")
        return cls(**{"runtime": _PACKAGE_RUNTIME, **values})

    def with_runtime(self, runtime: RuntimeName) -> "Target":
        """Returns the default build of another runtime for the same core.

        `dataclasses.replace` differs: it keeps this target's rounding and multipliers.

        Args:
            runtime: The runtime's name. If it has no reference kernels, `"m55"` replaces the reference core.

        Returns:
            The target, with the rounding and the multipliers of `runtime`.

        Raises:
            HeliajaxError: If `runtime` is not the name of a runtime.
        """
        default_build = Target(runtime=runtime)
        if self.core == "reference" and default_build.record.library != "cmsis_nn":
            return default_build
        return replace(default_build, core=self.core)

    @property
    def record(self) -> Runtime:
        """The description of the runtime: its `title`, its `release` and the operators that it accepts."""
        return RUNTIMES[self.runtime]

    @property
    def quantizes_by_reciprocal(self) -> bool:
        """Whether QUANTIZE multiplies floats by the reciprocal of the scale instead of dividing them."""
        return self.core == "m55" and self.record.variants.quantizes_by_reciprocal

    @property
    def variants(self) -> KernelVariants:
        """The formulas that the runtime uses on this core."""
        variants = self.record.variants
        if self.core == "reference":
            return replace(variants, saturates_lstm_terms=True, narrows_after_rounding=True)
        return variants


DEFAULT_TARGET = Target()
