"""Trains a GRU that removes noise from synthetic audio, and streams it on TFLite Micro one frame per call.

The network takes the log spectrum of each frame and returns a gain for each frequency. It trains on short segments of
long recordings, and each segment starts from the state in which the previous one ended.
"""

import jax
import numpy as np
import optax
from common import ARENA_BYTES, parse_options
from flax import nnx
from rich.progress import track
from scipy.signal import ShortTimeFFT
from tflite_micro.python.tflite_micro import runtime

import heliajax as hj

SAMPLE_RATE = 8000
HOP_LENGTH = 32
STFT = ShortTimeFFT.from_window("hann", SAMPLE_RATE, 2 * HOP_LENGTH, HOP_LENGTH)
NOTE_LENGTH = 50 * HOP_LENGTH
UNIT_COUNT = 32
RECORDING_COUNT = 16
SEGMENT_FRAME_COUNT = 20
TRAINING_FRAME_COUNT = 2000
TEST_FRAME_COUNT = 10_000


class Denoiser(nnx.Module):
    def __init__(self, activation_bits: int, weight_bits: int, rngs: nnx.Rngs) -> None:
        # For a board, pass the firmware's target. This one is that of TFLite Micro's Python package.
        self.input = hj.nn.Quantize(bits=activation_bits, target=hj.Target(core="reference"))
        self.gru = hj.nn.GRU(STFT.f_pts, UNIT_COUNT, rngs=rngs)
        self.head = hj.nn.Linear(UNIT_COUNT, STFT.f_pts, weight_bits=weight_bits, rngs=rngs)

    def run_segment(self, features: np.ndarray, state: hj.QArray | None) -> tuple[hj.QArray, hj.QArray]:
        """Returns the gains for `features[batch, time, frequency]`, and the state after the last frame."""
        hidden_states, state = self.gru(self.input(features), initial_state=state, return_state=True)
        return hj.nn.sigmoid(self.head(hidden_states)), state

    def __call__(self, features: np.ndarray) -> hj.QArray:
        return self.run_segment(features, None)[0]


def synthesize_spectra(recording_count: int, frame_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the complex spectra `[recording, frame, frequency]` of random notes, without and with white noise."""
    rng = np.random.default_rng(seed)
    note_shape = (recording_count, frame_count * HOP_LENGTH // NOTE_LENGTH, 1)
    phases = 2 * np.pi * rng.uniform(300, 1200, note_shape) * np.arange(NOTE_LENGTH) / SAMPLE_RATE
    envelopes = rng.uniform(0, 1, note_shape) * np.hanning(NOTE_LENGTH)
    notes = envelopes * sum(np.sin(harmonic * phases) / harmonic for harmonic in (1, 2, 3))
    clean = notes.reshape(recording_count, -1)
    noisy = clean + rng.normal(0, 0.3, clean.shape)
    clean_spectra, noisy_spectra = STFT.stft(np.stack([clean, noisy]), p0=0, p1=frame_count).swapaxes(-1, -2)
    return clean_spectra.astype(np.complex64), noisy_spectra.astype(np.complex64)


def compute_features(spectra: np.ndarray) -> np.ndarray:
    return np.log1p(np.abs(spectra)) - 1


def compute_snr(clean: np.ndarray, estimate: np.ndarray) -> float:
    """Returns the signal-to-noise ratio of `estimate` in dB."""
    return float(20 * np.log10(np.linalg.norm(clean) / np.linalg.norm(estimate - clean)))


def train_in_segments(net: Denoiser, step_count: int) -> None:
    """Trains `net` on consecutive segments. The state carries over, and the gradient stops at a segment's start."""
    clean, noisy = synthesize_spectra(RECORDING_COUNT, TRAINING_FRAME_COUNT, seed=0)
    features = compute_features(noisy)
    optimizer = nnx.Optimizer(net, optax.adam(optax.cosine_decay_schedule(0.02, step_count)), wrt=nnx.Param)

    @nnx.jit
    def train_step(net: Denoiser, optimizer: nnx.Optimizer, state: hj.QArray, *segment: np.ndarray) -> hj.QArray:
        features, clean, noisy = segment

        def compute_loss(net: Denoiser) -> tuple[jax.Array, hj.QArray]:
            gains, final_state = net.run_segment(features, state)
            errors = gains.dequantize() * noisy - clean
            return (errors.real**2 + errors.imag**2).mean(), final_state

        gradients, final_state = nnx.grad(compute_loss, has_aux=True)(net)
        optimizer.update(net, gradients)
        return final_state

    # Starting from `None` would work too, but would compile the training step twice.
    _, state = nnx.jit(Denoiser.run_segment)(net, features[:, -SEGMENT_FRAME_COUNT:], None)
    for step in track(range(step_count), description="Training"):
        start = step * SEGMENT_FRAME_COUNT % TRAINING_FRAME_COUNT
        segment = [array[:, start : start + SEGMENT_FRAME_COUNT] for array in (features, clean, noisy)]
        state = train_step(net, optimizer, state, *segment)
    net.eval()


def main(arguments: list[str] | None = None) -> tuple[float, int]:
    """Returns the gain in signal-to-noise ratio in dB, and how many output integers differ from TFLite Micro's."""
    options = parse_options(__doc__, "gru_denoiser", 600, arguments)
    net = Denoiser(options.activation_bits, options.weight_bits, nnx.Rngs(0))
    train_in_segments(net, options.steps)

    clean, noisy = synthesize_spectra(1, TEST_FRAME_COUNT, seed=1)
    features = compute_features(noisy)
    model = hj.convert(net, features[:, :SEGMENT_FRAME_COUNT], streaming=True)
    model.save(options.out)
    print(f"Wrote {options.out}, {options.out.stat().st_size:,} bytes")

    # One interpreter runs the whole stream, and keeps the state between calls.
    interpreter = runtime.Interpreter.from_file(str(options.out), arena_size=ARENA_BYTES)
    frame_outputs = []
    for frame in model.inputs[0].quantize(features[0]):
        interpreter.set_input(frame[None, None], 0)
        interpreter.invoke()
        frame_outputs.append(interpreter.get_output(0).copy())
    runtime_outputs = np.concatenate(frame_outputs, axis=1)

    module_outputs = nnx.jit(Denoiser.__call__)(net, features).codes
    differing_count = int(np.sum(module_outputs != runtime_outputs))
    summary = f"{differing_count} of {runtime_outputs.size}"
    print(f"Output integers that differ between the Flax module and TFLite Micro: {summary}")
    gains = model.outputs[0].dequantize(runtime_outputs)
    noisy_snr = compute_snr(clean, noisy)
    denoised_snr = compute_snr(clean, np.asarray(gains) * noisy)
    print(f"Signal-to-noise ratio over {TEST_FRAME_COUNT:,} frames: {noisy_snr:.1f} dB in, {denoised_snr:.1f} dB out")
    return denoised_snr - noisy_snr, differing_count


if __name__ == "__main__":
    main()
