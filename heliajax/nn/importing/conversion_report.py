"""The signal-to-noise ratios that `from_float` measures."""

from dataclasses import dataclass

import numpy as np


def compute_snr_db(signal_power: np.ndarray | float, error_power: np.ndarray | float) -> np.ndarray:
    """Returns the ratio in dB, which is infinite where there is no error."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(np.equal(error_power, 0), np.inf, 10 * np.log10(np.divide(signal_power, error_power)))


@dataclass(frozen=True)
class OutputReport:
    """The accuracy of one output.

    Attributes:
        name: The name of the output's layer. For an `argmax` or `argmin`, that of the scores that it reads.
        snr_db: The power of the float output over that of the error, in dB.
        channel_snr_db: The same for each index of the last axis. NaN for a channel that is always 0 in the source.
    """

    name: str
    snr_db: float
    channel_snr_db: tuple[float, ...]


@dataclass(frozen=True, eq=False)
class ConversionReport:
    """How close the result of `from_float` was to its source on the calibration data. It prints as a table.

    Attributes:
        outputs: An entry for each output, with the fields `name`, `snr_db` and `channel_snr_db`.
        sample_count: The number of calibration samples that were measured.
        rescaled_layers: The layers whose output channels are the source's times a power of two each.

    Examples:
        >>> import numpy as np
        >>> from flax import nnx
        >>> import heliajax as hj
        >>> x = np.random.default_rng(0).normal(size=(64, 3)).astype(np.float32)
        >>> (output,) = hj.nn.from_float(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), x).report.outputs
        >>> output.snr_db > 30, len(output.channel_snr_db)
        (True, 2)
    """

    outputs: tuple[OutputReport, ...]
    sample_count: int
    rescaled_layers: tuple[str, ...] = ()

    def __repr__(self) -> str:
        lines = [f"{'SNR, dB':>7} {'worst channel':>13} {'its SNR, dB':>11}  output"]
        for output in self.outputs:
            channel = int(np.nan_to_num(output.channel_snr_db, nan=np.inf).argmin())
            lines.append(f"{output.snr_db:7.1f} {channel:13} {output.channel_snr_db[channel]:11.1f}  {output.name}")
        lines.append(f"Measured against the float source on {self.sample_count} calibration samples.")
        if self.rescaled_layers:
            lines.append(f"Channels were rescaled in: {', '.join(self.rescaled_layers)}")
        return "\n".join(lines)
