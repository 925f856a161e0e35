"""The module that `from_float` and `from_model` return."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.tree_util import PyTreeDef

from heliajax import ops
from heliajax.errors import DTypeError, require
from heliajax.graph import Graph, Node, Signature, Tensor, interpreter
from heliajax.graph.frontends.capture import capture_graph
from heliajax.graph.interface_names import list_input_keys, name_interface, order_by_name
from heliajax.graph.passes.layout import optimize_layouts
from heliajax.graph.passes.max_subtraction import remove_exact_max_subtractions
from heliajax.nn.basic import Quantize
from heliajax.nn.importing.composite_layers import GruLayer, LstmLayer
from heliajax.nn.importing.conversion_report import ConversionReport
from heliajax.nn.importing.layers import FixedScaleLayer, ObservedLayer, WeightedLayer
from heliajax.nn.importing.sample_axis import Operand, map_arrays
from heliajax.nn.importing.selection import select_layers
from heliajax.nn.modes import find_modules
from heliajax.nn.ranges import Range
from heliajax.ops import recording
from heliajax.quant import QArray, Target
from heliajax.quant.array_types import Array
from heliajax.quant.jax_internals import is_x64_enabled
from heliajax.quant.tracing import is_concrete
from heliajax.runtime.input_checks import check_input_values, count_samples, get_sample_shape, omits_unit_axis

type ImportedLayer = FixedScaleLayer | GruLayer | LstmLayer | ObservedLayer | WeightedLayer
type Input = Array | QArray | Mapping[str, Array | QArray]

# This metadata lists the arena offset of each tensor by index, and conversion changes the indices.
_MEMORY_PLAN_KEY = "OfflineMemoryAllocation"


class Network(nnx.Module):
    """A graph of the device's operators as a trainable module. `from_float` and `from_model` create one.

    Args:
        graph: The graph of one invocation, with a node for each of `layers`.
        structure: The tree structure of the outputs, or `None` for one output or a tuple.
        output_names: The name to give each output in the converted model, if the source has names.

    Attributes:
        inputs: The `Quantize` module of each input, or `None` for an input whose scale cannot change.
        layers: One module for each operator, in order of execution. `network[name]` returns one.
        target: The build of the device library that the module matches.
        report: What `from_float` measured against its source, or `None` after `from_model`. Training does not
            update it, and a checkpoint does not store it.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = np.linspace(-1, 1, 24, dtype=np.float32).reshape(8, 3)
        >>> net = hj.nn.from_float(jax.nn.relu, x)
        >>> net.names
        ['relu']
        >>> y = net(x)
        >>> y.shape, y.bits
        ((8, 3), 8)
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Quantize | None],
        layers: Sequence[ImportedLayer],
        target: Target,
        structure: PyTreeDef | None = None,
        output_names: tuple[str, ...] = (),
    ) -> None:
        self.graph = graph
        self.target = target
        self.report: ConversionReport | None = None
        self.structure = nnx.static(structure)
        self.output_names = nnx.static(output_names)
        self.inputs = nnx.List(inputs)
        self.layers = nnx.List(layers)
        self.eval()

    @property
    def names(self) -> list[str]:
        """The name of each layer."""
        return [self.graph.get_node_name(node) for node in self.graph.nodes]

    def __getitem__(self, name: str) -> ImportedLayer:
        """Returns one layer.

        Args:
            name: A layer's name, the start of its path, or a pattern with `*`.

        Returns:
            The layer's module.

        Raises:
            HeliajaxError: `name` matches no layer, or several.
        """
        matches = select_layers("the key", [name], self.names)
        require(len(matches) == 1, "\n  ".join([f"{name!r} names {len(matches)} layers:", *matches]))
        return self.layers[self.names.index(matches[0])]

    def __call__(self, *inputs: Input) -> Any:
        """Runs N independent samples, each from reset state.

        Args:
            *inputs: For each input of the graph, `(N, *shape)`, or `(N, *shape[1:])` if `shape` starts with 1.
                A quantized input takes floats, its quantized values or a `QArray`. Other inputs keep their type.
                One dictionary may give all inputs by name.

        Returns:
            The outputs, each with the leading axis N: one output, a tuple, or the tree that the source function
            returns. A quantized output is a `QArray`.

        Raises:
            DTypeError: An input has another type.
            HeliajaxError: An input has another shape, holds NaN, or leads to an index that is out of range.
                The values of traced inputs are not checked.
        """
        return self._arrange_outputs(self._compute_tensors(inputs, self.graph.outputs))

    def trace(self, *inputs: Input) -> dict[str, Operand]:
        """Runs N independent samples as a call does, and keeps the output of every layer, with its gradient.

        Args:
            *inputs: As for a call.

        Returns:
            Each input and each layer's output by name, with the leading axis N. A quantized one is a `QArray`.
            The keys include all of `names`.

        Raises:
            HeliajaxError: An input is invalid as for a call, or `convert` is capturing the call.
        """
        require(not recording.is_capturing(), "trace cannot be converted; convert the network itself")
        graph = self.graph
        indices = (*graph.inputs, *(index for node in graph.nodes for index in node.outputs))
        return dict(zip((graph.names[index] for index in indices), self._compute_tensors(inputs, indices), strict=True))

    def _compute_tensors(self, inputs: Sequence[Input], indices: Sequence[int]) -> list[Operand]:
        """Returns the tensors `indices` of the graph for N independent samples."""
        return self._run_samples(self._check_inputs(inputs), tuple(indices), carry_state=False)

    def _arrange_outputs(self, outputs: list[Operand]) -> Any:
        if self.structure is not None:
            return jax.tree.unflatten(self.structure, outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def stream(self, *inputs: Input) -> Any:
        """Runs N consecutive invocations from reset state. The state and its gradient carry from each to the next.

        Args:
            *inputs: As for a call, with time as the leading axis.

        Returns:
            The outputs of each invocation, as for a call.

        Raises:
            HeliajaxError: An input is invalid as for a call, a range is tracking the data, or `convert` is
                capturing the call.
        """
        require(not recording.is_capturing(), "stream cannot be converted; convert the network itself")
        is_tracking = any(layer_range.tracking for layer_range in find_modules(self, Range))
        require(not is_tracking, "ranges cannot be updated in a stream; freeze them")
        outputs = self._run_samples(self._check_inputs(inputs), self.graph.outputs, bool(self.graph.variables))
        return self._arrange_outputs(outputs)

    def captured(self, *example: Input) -> Graph:
        """Captures the integer graph of one invocation, for `convert`.

        Args:
            *example: Optional inputs, as for a call. They are only checked.

        Returns:
            The graph, with the source's output names, signatures and metadata.

        Raises:
            HeliajaxError: `example` is invalid, or the module is in training or float warm-up mode.
        """
        if example:
            self._check_inputs(example)
        input_count = len(self.graph.inputs)
        declared = [self._declare_input(position) for position in range(input_count)]
        declared += [self.graph.tensors[index] for index in self.graph.variables]
        graphdef, state = nnx.split(self)

        def invoke_copy(*arrays: Array) -> tuple[list[Operand], list[Operand]]:
            operands = [tensor.holding(x, self.target) for tensor, x in zip(declared, arrays, strict=True)]
            copy = nnx.merge(graphdef, state, copy=True)
            return copy._invoke(operands[:input_count], operands[input_count:], None, self.graph.outputs)

        with jax.enable_x64(self._needs_x64()):
            shapes = [jax.ShapeDtypeStruct(tensor.shape, tensor.dtype) for tensor in declared]
            graph = capture_graph(invoke_copy, shapes, declared=declared)[0]
            # A quantized model keeps its operators. Doing this on the layers would change their checkpoint keys.
            if not any(tensor.grid for tensor in self.graph.tensors):
                graph = optimize_layouts(remove_exact_max_subtractions(graph))
            graph = _copy_interface(graph, self.graph)
        if self.structure is None:
            return graph
        return name_interface(graph, inputs=list_input_keys(self.graph), outputs=self.output_names)

    def _needs_x64(self) -> bool:
        computed_tensors = (tensor for tensor in self.graph.tensors if not tensor.constant)
        return is_x64_enabled() or any(tensor.dtype.itemsize == 8 for tensor in computed_tensors)

    def _get_input_tensors(self) -> list[Tensor]:
        return [self.graph.tensors[index] for index in self.graph.inputs]

    def _declare_input(self, position: int) -> Tensor:
        """Returns an input tensor of the converted model."""
        tensor = self._get_input_tensors()[position]
        quantizer = self.inputs[position]
        if quantizer is None:
            return tensor
        require(not quantizer.range.tracking, "the module is in training mode; call eval() on it")
        require(quantizer.exact, "the module is in float warm-up mode, which the device cannot run; call use_integers")
        grid = jax.tree.map(np.asarray, quantizer.range.grid(quantizer.bits))
        return replace(tensor, dtype=grid.dtype, grid=grid)

    def _check_inputs(self, arguments: Sequence[Input]) -> tuple[Operand, ...]:
        """Returns the inputs as arrays, after checking their shapes, types and values."""
        if len(arguments) == 1 and isinstance(arguments[0], Mapping):
            arguments = order_by_name("the dictionary of inputs", arguments[0], list_input_keys(self.graph))
        inputs = tuple(x if isinstance(x, QArray | jax.Array) else np.asarray(x) for x in arguments)
        tensors = self._get_input_tensors()
        count_samples(tensors, inputs)
        for position, (x, tensor, quantizer) in enumerate(zip(inputs, tensors, self.inputs, strict=True)):
            dtype = tensor.dtype if quantizer is None else np.dtype(f"int{quantizer.bits}")
            is_quantized = quantizer is not None or tensor.grid is not None
            accepts_floats = is_quantized or dtype.kind == "f"
            if x.dtype != dtype and not (accepts_floats and jnp.issubdtype(x.dtype, np.floating)):
                expected = f"float or {dtype} codes" if is_quantized else dtype
                raise DTypeError(f"input {position} is {x.dtype}; it must be {expected}")
        # A jitted function may close over concrete inputs, and the check must not be staged into it.
        with jax.ensure_compile_time_eval():
            check_input_values(self.graph, inputs)
        return inputs

    def _convert_input(self, position: int, x: Operand) -> Operand:
        """Returns an input as the operand that the graph reads."""
        tensor = self._get_input_tensors()[position]
        quantizer = self.inputs[position]
        is_float = jnp.issubdtype(x.dtype, np.floating)
        if quantizer is not None and is_float and not isinstance(x, QArray):
            return quantizer(x)
        grid = tensor.grid if quantizer is None else quantizer.range.grid(quantizer.bits)
        if grid is None:
            return jnp.asarray(x.codes if isinstance(x, QArray) else x, tensor.dtype)
        if isinstance(x, QArray):
            return ops.requantize(replace(x, target=self.target), out=grid)
        codes = grid.quantize(x, self.target) if is_float else jnp.asarray(x)
        return QArray(codes, grid, None, self.target)

    def _create_state(self, sample_count: int | None) -> list[Operand]:
        """Returns the reset value of each variable."""
        state = []
        for index, value in zip(self.graph.variables, interpreter.get_initial_state(self.graph), strict=True):
            samples = value if sample_count is None else jnp.broadcast_to(value, (sample_count, *value.shape))
            state.append(self.graph.tensors[index].holding(samples, self.target))
        return state

    def _run_samples(self, inputs: tuple[Operand, ...], indices: tuple[int, ...], carry_state: bool) -> list[Operand]:
        with jax.enable_x64(self._needs_x64()):
            is_eager = is_concrete(inputs) and not recording.is_capturing()
            if not is_eager:
                return _run_network(self, inputs, indices, carry_state)
            if self._may_update_state():
                return _run_and_update_network(self, inputs, indices, carry_state)
            # `nnx.jit` writes the state back, which Flax forbids inside a `jax.jit` that closes over the module.
            return _run_network_copy(*nnx.split(self), inputs, indices, carry_state)

    def _may_update_state(self) -> bool:
        """Returns whether a range tracks the data, or a layer has a user's hook, which may hold state."""
        weighted_layers = find_modules(self, WeightedLayer)
        has_hooks = any(layer.kernel_transform or layer.weight_quantizer for layer in weighted_layers)
        return has_hooks or any(layer_range.tracking for layer_range in find_modules(self, Range))

    def _invoke(
        self, inputs: Sequence[Operand], state: Sequence[Operand], sample_count: int | None, indices: Sequence[int]
    ) -> tuple[list[Operand], list[Operand]]:
        """Returns the tensors `indices` and the new state of one invocation on each sample."""
        graph = self.graph
        layers = dict(zip(graph.nodes, self.layers, strict=True))

        def evaluate_node(node: Node, operands: list[Operand | None]) -> list[Operand]:
            results = layers[node](operands, sample_count)
            return [replace(y, target=self.target) if isinstance(y, QArray) else y for y in results]

        initial_values = dict(zip((*graph.inputs, *graph.variables), (*inputs, *state), strict=True))
        values = interpreter.run_graph(graph, initial_values, evaluate_node)
        return [values[index] for index in indices], [values[index] for index in graph.variables]

    def _scan_invocations(self, inputs: Sequence[Operand], indices: Sequence[int]) -> list[Operand]:
        """Returns the tensors `indices` of consecutive invocations, one for each index of the leading axis."""

        def attach_values(state: Sequence[Operand]) -> list[Operand]:
            # The carry needs the same tree structure in every iteration, and floats for its gradient.
            return [replace(x, values=x.real) if isinstance(x, QArray) else x for x in state]

        def invoke_once(state: list[Operand], time: jax.Array) -> tuple[list[Operand], list[Operand]]:
            frames = [map_arrays(lambda array: array[time][None], x) for x in inputs]
            outputs, state = self._invoke(frames, state, 1, indices)
            return attach_values(state), outputs

        def remove_unit_axis(y: Operand) -> Operand:
            if isinstance(y, QArray):
                # `scan` stacks one copy of the quantization parameters for each invocation.
                y = replace(y, grid=jax.tree.map(lambda array: array[0], y.grid))
            return map_arrays(lambda array: array[:, 0], y)

        times = jnp.arange(inputs[0].shape[0])
        _, outputs = lax.scan(invoke_once, attach_values(self._create_state(1)), times)
        return [remove_unit_axis(y) for y in outputs]


def _reshape_operand(x: Operand, shape: tuple[int, ...]) -> Operand:
    if x.shape == shape:
        return x
    return (
        ops.reshape(x, shape=shape) if recording.is_capturing() else map_arrays(lambda array: array.reshape(shape), x)
    )


def _run_network(
    network: Network, inputs: tuple[Operand, ...], indices: tuple[int, ...], carry_state: bool
) -> list[Operand]:
    graph = network.graph
    input_tensors = network._get_input_tensors()
    batch_size = inputs[0].shape[0]
    # Inside a module that is being converted, the one sample is the invocation.
    sample_count = None if recording.is_capturing() else batch_size
    sample_axis = () if sample_count is None else (sample_count,)
    require(
        sample_axis or all(node.op != "read_variable" for node in graph.nodes),
        "a network with resource variables cannot be converted as a part of another module; convert it alone",
    )
    operands = [
        _reshape_operand(network._convert_input(position, x), (*sample_axis, *tensor.shape))
        for position, (x, tensor) in enumerate(zip(inputs, input_tensors, strict=True))
    ]
    if carry_state:
        results = network._scan_invocations(operands, indices)
    else:
        results, _ = network._invoke(operands, network._create_state(sample_count), sample_count, indices)

    drops_unit_axis = omits_unit_axis(input_tensors, inputs)
    outputs = []
    for y, index in zip(results, indices, strict=True):
        tensor = graph.tensors[index]
        sample_shape = get_sample_shape(tensor) if drops_unit_axis else tensor.shape
        outputs.append(_reshape_operand(y, (batch_size, *sample_shape)))
    return outputs


_run_and_update_network = nnx.jit(_run_network, static_argnums=(2, 3))


@functools.partial(jax.jit, static_argnums=(0, 3, 4))
def _run_network_copy(
    graphdef: nnx.GraphDef, state: nnx.State, inputs: tuple[Operand, ...], indices: tuple[int, ...], carry_state: bool
) -> list[Operand]:
    return _run_network(nnx.merge(graphdef, state), inputs, indices, carry_state)


def _copy_interface(graph: Graph, source: Graph) -> Graph:
    """Returns `graph` with the output names, signatures and metadata of `source`, which firmware may look up."""
    tensors = list(graph.tensors)
    for index, source_index in zip(graph.outputs, source.outputs, strict=True):
        original = source.tensors[source_index]
        tensors[index] = replace(tensors[index], name=original.name, shape_signature=original.shape_signature)
    metadata = tuple((key, data) for key, data in source.metadata if key != _MEMORY_PLAN_KEY)
    return replace(graph, tensors=tuple(tensors), metadata=metadata, signatures=translate_signatures(graph, source))


def translate_signatures(graph: Graph, source: Graph) -> tuple[Signature, ...]:
    """Returns the signatures of `source`, for the inputs and outputs at the same positions in `graph`."""
    new_indices = dict(zip((*source.inputs, *source.outputs), (*graph.inputs, *graph.outputs), strict=True))
    signatures = tuple(signature.remap_indices(new_indices) for signature in source.signatures)
    return signatures or graph.signatures
