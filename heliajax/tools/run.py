"""Computes a model's outputs for a whole data set."""

import io
from contextlib import closing
from pathlib import Path
from typing import Any

import jax
import numpy as np

from heliajax.formats.atomic_file import StrPath, require_distinct_output
from heliajax.formats.npz_writer import encode_npz, stream_npz
from heliajax.runtime.datasets import Batch, Data, Dataset
from heliajax.runtime.loading import Source
from heliajax.runtime.model import Model
from heliajax.runtime.runner import Runner, resolve_model
from heliajax.tools import pipeline

type Outputs = dict[str, np.ndarray]


def run(
    model: Model | Source,
    data: Data,
    output: StrPath | None = None,
    *,
    stream: bool = False,
    dequantize: bool = False,
    compress: bool = False,
    limit: int | None = None,
    batch_size: int | None = None,
    progress: bool = False,
) -> Any:
    """Runs the model on every sample of `data`.

    Float data is quantized as the device does it. Integer data must have the model's type.

    Args:
        model: A `Model`, or the path or bytes of a model file.
        data: A data file or a directory of them; one batch; or any iterable of batches. A batch is an array of shape
            `(N, *input_shape)`, a tuple of the inputs and optionally labels, or a mapping with the keys `input_0`,
            `input_1`...
        output: A `.npz` file to write atomically and in bounded memory. With several processes, process 0 writes it.
        stream: Treat the samples as time steps, and carry the model's state from each to the next. By default the
            state is reset before each sample.
        dequantize: Give float32 values instead of quantized ones.
        compress: Compress `output`.
        limit: Stop after this many samples.
        batch_size: The number of samples in memory at once. It does not affect the result.
        progress: Show a progress bar, if standard error is a terminal.

    Returns:
        A dict of the arrays `output_0`, `output_1`..., each `(N, *output_shape)`; or, with `output`, the sample count.

    Raises:
        HeliajaxError: If `data` does not fit the model, or if `output` is read-only or is one of the input files.
        OSError: If a file cannot be read or written. An existing `output` is then unchanged.

    Examples:
        >>> import heliajax as hj
        >>> import numpy as np
        >>> from flax import nnx
        >>> x = np.linspace(-1, 1, 32, dtype=np.float32).reshape(8, 4)
        >>> network = nnx.Sequential(hj.nn.Quantize(), hj.nn.Linear(4, 2, rngs=nnx.Rngs(0)))
        >>> _ = network(x)  # Sets the ranges.
        >>> network.eval()
        >>> outputs = hj.run(hj.convert(network, x[:1]), x)["output_0"]
        >>> outputs.shape, outputs.dtype.name
        ((8, 2), 'int8')
    """
    model = resolve_model(model)
    dataset = Dataset(model, data, limit=limit, read_expected=False)
    if output is not None:
        output = Path(output).expanduser()
        require_distinct_output(output, [model.source_path, *dataset.source_paths])
    runner = Runner(model, stream)

    def compute_outputs(batch: Batch) -> Outputs:
        outputs = {}
        for index, (values, tensor) in enumerate(zip(runner(batch.inputs), model.outputs, strict=True)):
            if dataset.first_part.drops_unit_axis and tensor.shape[:1] == (1,):
                values = values[:, 0]
            if dequantize and tensor.grid:
                values = tensor.dequantize(values)
            outputs[f"output_{index}"] = np.asarray(values)
        return outputs

    job = pipeline.Job(compute_outputs, encode_npz, _decode_npz)
    with closing(pipeline.compute_batches(dataset, job, batch_size, progress, not runner.sequential)) as batches:
        if output is None:
            all_batches = list(batches)
            return {key: np.concatenate([batch[key] for batch in all_batches]) for key in all_batches[0]}
        if jax.process_index() != 0:
            return sum(len(batch["output_0"]) for batch in batches)
        return stream_npz(output, batches, compress=compress)


def _decode_npz(message: bytes) -> Outputs:
    return dict(np.load(io.BytesIO(message)))
