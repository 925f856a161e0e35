"""Runs a function of one sample over many samples, in chunks of a fixed size.

A new sample count compiles nothing, and the activations of a chunk stay in cache. On the CPU each core processes
chunks of its own, which is faster than splitting every small operator across the cores.
"""

import functools
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.kernels.lowering import layout
from heliajax.quant.array_types import Array
from heliajax.quant.jax_internals import CPU_PARALLEL_TASK_PASS
from heliajax.quant.tracing import is_concrete

type Arrays = tuple[Array, ...]

# The element count of the largest tensor of one chunk.
_CPU_CHUNK_ELEMENTS = 5 * 2**16
_ACCELERATOR_CHUNK_ELEMENTS = 2**26
_CPU_CHUNKS_PER_CALL = 8
# An accelerator runs a small batch in a chunk that is smaller by a power of this factor. Each size compiles once.
_ACCELERATOR_CHUNK_RATIO = 16
_TIME_STEPS_PER_CALL = 256
_CPU_COMPILER_OPTIONS = {"xla_cpu_prefer_vector_width": 512, "xla_disable_hlo_passes": CPU_PARALLEL_TASK_PASS}


def _jit_for_host_calls(function: Callable[..., object]) -> jax.stages.Wrapped:
    """Jits `function` with compiler options, which JAX rejects inside another `jit`."""
    return jax.jit(function, compiler_options=_CPU_COMPILER_OPTIONS if layout.is_cpu_backend() else None)


def _count_workers() -> int:
    """Returns the number of concurrent calls: one per core, or on an accelerator enough to overlap transfers."""
    if not layout.is_cpu_backend():
        return 4
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(core_count // jax.local_device_count(), 1)


@functools.cache
def _get_thread_pool(worker_count: int) -> ThreadPoolExecutor:
    """Returns a shared pool. Starting threads for each call would take longer than a thousand small samples."""
    return ThreadPoolExecutor(worker_count)


def _shard_across_devices(function: Callable[..., Arrays]) -> Callable[..., Arrays]:
    """Splits the rows of the arrays and results of `function(count, arrays)` across the local devices."""
    mesh = jax.sharding.Mesh(jax.local_devices(), ("samples",))
    rows = jax.P("samples")
    return jax.shard_map(function, mesh=mesh, in_specs=(jax.P(), rows), out_specs=rows, check_vma=False)


def pad_rows(x: np.ndarray, row_count: int) -> np.ndarray:
    """Appends rows of zeros to `x`, up to `row_count`."""
    if len(x) == row_count:
        return x
    return np.concatenate([x, np.zeros((row_count - len(x), *x.shape[1:]), x.dtype)])


def _choose_chunk_size(element_count: int) -> int:
    """Returns the samples per chunk, a power of two, if the largest tensor has `element_count` elements."""
    element_count = max(element_count, 64)
    if layout.is_cpu_backend():
        sample_count = _CPU_CHUNK_ELEMENTS // element_count
        # A dot gains nothing from more than 64 rows, so only the smallest tensors get more.
        sample_count = min(sample_count, max(64, sample_count // 4))
    else:
        sample_count = _ACCELERATOR_CHUNK_ELEMENTS // element_count
    return 1 << (max(sample_count, 1).bit_length() - 1)


class Batched:
    """Maps `function(*arrays) -> arrays` over the leading axis.

    Args:
        function: A function of one sample.
        element_count: The size of the largest tensor that `function` computes.
    """

    def __init__(self, function: Callable[..., Arrays], element_count: int) -> None:
        self.chunk = _choose_chunk_size(element_count)
        self._mapped = jax.jit(jax.vmap(function))
        self._mapped_from_host = _jit_for_host_calls(self._mapped)
        # A dot of one row does not use XLA's int8 kernels, so a small single sample runs as two copies.
        self._single_sample_copies = 2 if element_count <= 4096 else 1
        self._programs: dict[tuple[jax.ShapeDtypeStruct, ...], jax.stages.Compiled] = {}

    def __call__(self, inputs: Sequence[Array]) -> Arrays:
        """Returns the stacked results: NumPy arrays for concrete inputs."""
        if not is_concrete(inputs):
            return self._run_traced(inputs)
        arrays = [np.asarray(x) for x in inputs]
        sample_count = len(arrays[0])
        if sample_count == 1:
            results = self._mapped_from_host(*(x.repeat(self._single_sample_copies, 0) for x in arrays))
            return tuple(np.array(result)[:1] for result in results)
        if not layout.is_cpu_backend() and sample_count * _ACCELERATOR_CHUNK_RATIO <= self.chunk:
            return self._run_small_batch(arrays)
        return self._run_concurrently(arrays)

    def _map_chunks(self, active_chunk_count: Array | int, inputs: Arrays) -> Arrays:
        """Returns the results of the first `active_chunk_count` chunks of `inputs`, followed by zeros."""
        chunk_count = len(inputs[0]) // self.chunk
        if chunk_count == 1:
            return self._mapped(*inputs)
        result_specs = self._mapped.eval_shape(*(x[: self.chunk] for x in inputs))
        flat_inputs = [x.reshape(chunk_count, x.size // chunk_count) for x in inputs]

        def run_chunk(index: jax.Array, flat_results: Arrays) -> Arrays:
            # Flat and behind barriers, each copy is one long loop that is not fused into an operator.
            flat_chunks = [lax.dynamic_index_in_dim(x, index, keepdims=False) for x in flat_inputs]
            flat_chunks = lax.optimization_barrier(flat_chunks)
            chunks = [flat.reshape(self.chunk, *x.shape[1:]) for flat, x in zip(flat_chunks, inputs, strict=True)]
            chunk_results = lax.optimization_barrier(self._mapped(*chunks))
            return tuple(
                lax.dynamic_update_index_in_dim(flat_result, chunk_result.ravel(), index, 0)
                for flat_result, chunk_result in zip(flat_results, chunk_results, strict=True)
            )

        zeros = tuple(jnp.zeros((chunk_count, spec.size), spec.dtype) for spec in result_specs)
        flat_results = lax.fori_loop(0, active_chunk_count, run_chunk, zeros)
        return tuple(
            flat_result.reshape(len(inputs[0]), *spec.shape[1:])
            for flat_result, spec in zip(flat_results, result_specs, strict=True)
        )

    def _run_traced(self, inputs: Sequence[Array]) -> Arrays:
        sample_count = len(inputs[0])
        if sample_count <= self.chunk:
            return self._mapped(*inputs)
        chunk_count = math.ceil(sample_count / self.chunk)
        row_padding = (0, chunk_count * self.chunk - sample_count)
        padded_inputs = tuple(jnp.pad(x, [row_padding] + [(0, 0)] * (x.ndim - 1)) for x in inputs)
        return tuple(result[:sample_count] for result in self._map_chunks(chunk_count, padded_inputs))

    def _run_small_batch(self, inputs: Sequence[np.ndarray]) -> Arrays:
        sample_count = len(inputs[0])
        row_count = self.chunk
        while row_count // _ACCELERATOR_CHUNK_RATIO >= max(sample_count, _ACCELERATOR_CHUNK_RATIO):
            row_count //= _ACCELERATOR_CHUNK_RATIO
        results = self._mapped_from_host(*(pad_rows(x, row_count) for x in inputs))
        return tuple(np.asarray(result)[:sample_count].copy() for result in results)

    def _compile_program(self, inputs: Sequence[np.ndarray], row_count: int) -> jax.stages.Compiled:
        """Returns `_map_chunks` compiled for `row_count` rows of `inputs`, from the cache if possible."""
        specs = tuple(jax.ShapeDtypeStruct((row_count, *x.shape[1:]), x.dtype) for x in inputs)
        if specs not in self._programs:
            function = _shard_across_devices(self._map_chunks) if jax.local_device_count() > 1 else self._map_chunks
            self._programs[specs] = _jit_for_host_calls(function).lower(np.int32(0), specs).compile()
        return self._programs[specs]

    def _run_concurrently(self, inputs: Sequence[np.ndarray]) -> Arrays:
        sample_count = len(inputs[0])
        device_count, worker_count = jax.local_device_count(), _count_workers()
        rows_per_device = self.chunk * (_CPU_CHUNKS_PER_CALL if layout.is_cpu_backend() else 1)
        program_rows = rows_per_device * device_count
        program = self._compile_program(inputs, program_rows)
        results = tuple(np.empty((sample_count, *spec.shape[1:]), spec.dtype) for spec in program.out_info)
        samples_per_call = program_rows
        if device_count == 1:
            chunks_per_worker = max(math.ceil(sample_count / (worker_count * self.chunk)), 2)
            samples_per_call = min(program_rows, chunks_per_worker * self.chunk)

        def run_call(start: int) -> None:
            row_count = min(samples_per_call, sample_count - start)
            rows = slice(start, start + row_count)
            active_chunk_count = np.int32(math.ceil(min(row_count, rows_per_device) / self.chunk))
            call_results = program(active_chunk_count, tuple(pad_rows(x[rows], program_rows) for x in inputs))
            for result, call_result in zip(results, call_results, strict=True):
                result[rows] = np.asarray(call_result)[:row_count]

        starts = range(0, sample_count, samples_per_call)
        if len(starts) == 1:
            run_call(0)
        else:
            list(_get_thread_pool(worker_count).map(run_call, starts))
        return results


class Scanned:
    """Carries the state of `step(state, arrays) -> (state, arrays)` along the leading axis."""

    def __init__(self, step: Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]) -> None:
        self._step = step

        def step_unless_padding(state: Arrays, entry: tuple[Array, Arrays]) -> tuple[Arrays, Arrays]:
            is_sample, inputs = entry
            new_state, outputs = step(state, inputs)
            return tuple(lax.select(is_sample, new, old) for new, old in zip(new_state, state, strict=True)), outputs

        self._scan_from_host = _jit_for_host_calls(functools.partial(lax.scan, step_unless_padding))

    def __call__(self, state: Arrays, inputs: Sequence[Array]) -> Arrays:
        """Returns the stacked outputs of all time steps."""
        if not is_concrete(inputs):
            return lax.scan(self._step, state, tuple(inputs))[1]
        return self.advance(state, inputs)[1]

    def advance(self, state: Arrays, inputs: Sequence[Array]) -> tuple[Arrays, Arrays]:
        """Returns the state after concrete `inputs`, and their outputs."""
        arrays = [np.asarray(x) for x in inputs]
        step_count = len(arrays[0])
        call_outputs = []
        for start in range(0, max(step_count, 1), _TIME_STEPS_PER_CALL):
            stop = start + _TIME_STEPS_PER_CALL
            is_sample = np.arange(start, stop) < step_count
            padded_inputs = tuple(pad_rows(x[start:stop], _TIME_STEPS_PER_CALL) for x in arrays)
            state, outputs = self._scan_from_host(state, (is_sample, padded_inputs))
            call_outputs.append(outputs)
        return state, tuple(np.concatenate(parts)[:step_count] for parts in zip(*call_outputs, strict=True))
