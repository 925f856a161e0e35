"""Runs a float `.tflite` model on LiteRT, as a reference for a quantized one."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from heliajax.errors import HeliajaxError


class LiteRTFunction:
    """A float model as a function of batches. With `stream`, state carries from each sample to the next."""

    def __init__(self, model_bytes: bytes, stream: bool) -> None:
        self._stream = stream
        try:
            self._interpreter = Interpreter(model_content=model_bytes, num_threads=1)
            self._interpreter.allocate_tensors()
        except (ValueError, RuntimeError) as error:
            raise HeliajaxError(f"LiteRT cannot run this float model: {error}") from None
        self._input_details = self._interpreter.get_input_details()
        self._output_details = self._interpreter.get_output_details()

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        # One invocation per sample keeps the order of float sums independent of the batch size.
        sample_outputs = [self._invoke_sample(sample) for sample in zip(*inputs, strict=True)]
        return [np.stack(rows) for rows in zip(*sample_outputs, strict=True)]

    def _invoke_sample(self, sample: tuple[np.ndarray, ...]) -> list[np.ndarray]:
        if not self._stream:
            self._interpreter.reset_all_variables()
        for array, details in zip(sample, self._input_details, strict=True):
            value = array.astype(details["dtype"], copy=False).reshape(details["shape"])
            self._interpreter.set_tensor(details["index"], value)
        try:
            self._interpreter.invoke()
        except RuntimeError as error:
            raise HeliajaxError(f"LiteRT cannot run this float model: {error}") from None
        return [self._interpreter.get_tensor(details["index"]) for details in self._output_details]
