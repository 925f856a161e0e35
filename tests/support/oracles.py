"""Runs a file on TFLite Micro or on LiteRT's reference kernels, in a subprocess because a bad file can abort either."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np

from tests.support.tflite_micro import create_interpreter


class OracleError(Exception):
    """The oracle returned an error, or crashed."""


def _invoke_tflite_micro(data, inputs, output_count):
    tflite_micro = create_interpreter(data)
    for sample in zip(*inputs, strict=True):
        for index, x in enumerate(sample):
            tflite_micro.set_input(np.array(x), index)
        tflite_micro.invoke()
        yield [tflite_micro.get_output(index) for index in range(output_count)]


def _invoke_litert(data, inputs, output_count):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    litert = Interpreter(model_content=data, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    litert.allocate_tensors()
    for sample in zip(*inputs, strict=True):
        for details, x in zip(litert.get_input_details(), sample, strict=True):
            litert.set_tensor(details["index"], np.array(x))
        litert.invoke()
        yield [litert.get_tensor(details["index"]) for details in litert.get_output_details()[:output_count]]


def _collect_outputs(invoke, *arguments):
    return tuple(np.stack(samples) for samples in zip(*invoke(*arguments), strict=True))


def _discard_output():
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


class Oracle:
    """One worker process, which is replaced if it crashes."""

    def __init__(self):
        self._pool = None

    def stream(self, data, inputs, output_count, use_tflite_micro=True):
        """Returns the outputs of a new interpreter for the file `data`, run on each sample of `inputs` in order."""
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _discard_output)
        invoke = _invoke_tflite_micro if use_tflite_micro else _invoke_litert
        try:
            return self._pool.submit(_collect_outputs, invoke, data, inputs, output_count).result()
        except (RuntimeError, ValueError) as error:
            if isinstance(error, BrokenProcessPool):
                self.close()
            raise OracleError(str(error)) from None

    def close(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = None
