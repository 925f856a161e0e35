"""The operator record, the registry, and how an operator call is staged.

An operator is called as `op(*operands, out=grid, **attributes)`. Operands are `QArray`s, unquantized
arrays (floats, booleans, indices) or `None`. `out` holds the quantization parameters of the result, or a tuple
of them for several results. Attributes are static. The result is a `QArray`, an array, or a tuple of them.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Required, TypedDict, Unpack, get_args, get_overloads

import jax
import numpy as np

from heliajax.errors import DTypeError, HeliajaxError, prefix_errors, require, require_choice
from heliajax.kernels.accumulate import Requantizer
from heliajax.ops import recording
from heliajax.ops.checks import get_dtype
from heliajax.quant import Grid, QArray, Target
from heliajax.quant.argument_checks import make_hashable
from heliajax.quant.array_types import Array
from heliajax.quant.target import DEFAULT_TARGET
from heliajax.quant.tracing import is_concrete

INT8 = ("int8",)
INT8_INT16 = ("int8", "int16")
INT8_FLOAT32 = ("int8", "float32")
NUMERIC = ("int8", "int16", "int32", "float32")
ALL_DTYPES = ("int8", "int16", "int32", "int64", "uint8", "bool", "float32")

Category = Literal["requantizing", "same_scale", "data_movement", "custom"]
OutputScale = Literal["free", "same", "fixed", "none"]
AccessPattern = Literal[
    "elementwise",
    "last_axis",
    "reduction",
    "window",
    "transposed_window",
    "split_join",
    "reshape",
    "transpose",
    "pad",
    "slice",
    "other",
]

OPERATORS: dict[str, "Operator"] = {}
"""Every operator, by name."""


@dataclass(frozen=True)
class Prepared:
    """The parameters that an operator derives from scales and shapes, as in TFLite Micro's Prepare step.

    Attributes:
        requantizers: Each multiplier and shift with its output offset, by name, in the order of the kernel's arguments.
        constants: The kernel's other derived arguments, by name, such as `diff_min` of softmax.
        lookup: Lookup tables, and the values that index them. These are not exported with reference outputs.
    """

    requantizers: Mapping[str, Requantizer] = field(default_factory=dict)
    constants: Mapping[str, Any] = field(default_factory=dict)
    lookup: Mapping[str, Array] = field(default_factory=dict)


class Properties(TypedDict, total=False):
    """The fields of `Operator` that a definition passes to its decorator."""

    dtypes: Required[tuple[str, ...]]
    access_pattern: Required[AccessPattern]
    max_rank: int
    data_operand: int
    litert_dtypes: tuple[str, ...]
    output_scale: OutputScale
    fixed_grids: Mapping[int, Grid]
    is_bounded: bool
    min_scale: Callable[..., Array | float]
    prepare: Callable[..., Prepared]
    weight_operands: tuple[int, ...]
    index_operand: int
    joins_operands: bool
    updates: tuple[int, ...]
    is_float_importable: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class Operator:
    """Everything that the rest of heliajax knows about one operator.

    Attributes:
        name: The name in `heliajax.ops` and in graphs.
        category: Which decorator of `heliajax.ops.decorators` defines the operator.
        signature: The operands (positional) and the attributes (keyword-only).
        exact: Computes the device's result, with its gradient.
        real: The same function of floats, including any fused activation. It takes no `out`.
        dtypes: The types of the data operand, without the int16 kernels that only some runtimes have. float32 is
            listed only where the result is exact.
        access_pattern: Which input elements an output element depends on. `"last_axis"` is a whole row;
            `"reduction"` and `"split_join"` act along the `axis` attribute. Graph passes skip or reject `"other"`.
        max_rank: The highest rank of the data operand.
        data_operand: The index of the data operand.
        litert_dtypes: The members of `dtypes` that TFLite Micro lacks. LiteRT's reference kernel defines them.
        output_scale: `"free"` if the caller chooses it, `"same"` if it is an operand's, `"fixed"` if the device
            dictates it, and `"none"` if the result is not quantized.
        fixed_grids: For a fixed output scale, the output's quantization parameters by input bit width.
        is_bounded: Whether the function's whole range fits the fixed output range, so that it never saturates.
        min_scale: Takes the operands and attributes and returns the smallest output scale that cannot overflow.
        prepare: Takes the arguments of the operator and returns the parameters that the operator passes to its
            kernel. It reads shapes and quantization parameters, never data. `None` if nothing is derived.
        weight_operands: The indices of the operands that are trainable when they are constant.
        index_operand: For a table lookup, the index of the operand that selects entries of the data operand.
        joins_operands: Whether it copies values of several operands, which must share quantization parameters.
        updates: The indices of the operands that are state. Their new values follow the outputs.
        is_float_importable: Whether `nn.from_float` may emit the operator.
    """

    name: str
    category: Category
    signature: inspect.Signature
    exact: Callable[..., Any]
    real: Callable[..., Any] | None
    dtypes: tuple[str, ...]
    access_pattern: AccessPattern
    output_scale: OutputScale
    max_rank: int = 6
    data_operand: int = 0
    litert_dtypes: tuple[str, ...] = ()
    fixed_grids: Mapping[int, Grid] = field(default_factory=dict)
    is_bounded: bool = False
    min_scale: Callable[..., Array | float] | None = None
    prepare: Callable[..., Prepared] | None = None
    weight_operands: tuple[int, ...] = ()
    index_operand: int | None = None
    joins_operands: bool = False
    updates: tuple[int, ...] = ()
    is_float_importable: bool = False

    def __post_init__(self) -> None:
        with prefix_errors(self.name):
            require(self.dtypes, "dtypes is empty; list the types of the data operand")
            require(set(self.litert_dtypes) <= set(self.dtypes), "litert_dtypes must be a subset of dtypes")
            require_choice("access_pattern", self.access_pattern, get_args(AccessPattern))
            require_choice("output_scale", self.output_scale, get_args(OutputScale))
            is_free = self.output_scale == "free"
            requires_out = self.attribute_defaults.get("out") is inspect.Parameter.empty
            require(is_free == requires_out, "`out` must be a required argument if and only if output_scale is 'free'")
            require(self.min_scale or not is_free, "min_scale is missing; a free output scale needs a lower limit")
            derives_parameters = is_free and self.category == "requantizing"
            require(self.prepare or not derives_parameters, "prepare is missing; it must derive the multipliers")
            is_fixed = self.output_scale == "fixed"
            require(is_fixed == bool(self.fixed_grids), "give fixed_grids if and only if output_scale is 'fixed'")

    @property
    def is_elementwise(self) -> bool:
        """Whether each output element depends only on the operands' elements at its index, after broadcasting."""
        return self.access_pattern == "elementwise"

    @property
    def passes_codes_through(self) -> bool:
        """Whether the output holds the input's quantized values without requantizing them."""
        return self.category in ("same_scale", "data_movement")

    @property
    def operand_count(self) -> int:
        """The number of declared operands. A variadic parameter counts as one."""
        return len(self.signature.parameters) - len(self.attribute_defaults)

    @property
    def attribute_defaults(self) -> dict[str, Any]:
        """The default of each attribute, `out` included. A required one has `inspect.Parameter.empty`."""
        parameters = self.signature.parameters.items()
        return {name: parameter.default for name, parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}

    def derive_parameters(self, *operands: Any, **attributes: Any) -> Prepared:
        """Returns the result of `prepare` for a call with these arguments."""
        if self.prepare is None:
            return Prepared()
        arguments = _bind_arguments(self.signature.bind, operands, attributes)
        with jax.enable_x64(True):
            return self.prepare(*arguments.args, **arguments.kwargs)

    def get_dtypes(self, target: Target) -> tuple[str, ...]:
        """Returns `dtypes`, and int16 if only some runtimes have that kernel and that of `target` is one."""
        return (*self.dtypes, "int16") if self.name in target.record.operators.added_int16 else self.dtypes

    def require_supported(self, operands: Sequence[Any]) -> None:
        """Raises unless the device runs the operator on the type and rank of its data operand."""
        data = operands[self.data_operand]
        dtype = get_dtype(data)
        dtypes = self.get_dtypes(get_target(tuple(operands)))
        if dtype.name not in dtypes and not (dtype.kind == "f" and "float32" in dtypes):
            raise DTypeError(f"the input is {dtype}; the device has this operator for {', '.join(dtypes)} only")
        rank = np.ndim(data)
        require(rank <= self.max_rank, f"the input has {rank} axes; the device takes at most {self.max_rank}")

    def __call__(self, *operands: Any, **attributes: Any) -> Any:
        """Runs the operator: inlined under a trace, and compiled once per shape for concrete operands."""
        grids = {"out": attributes.pop("out")} if "out" in attributes else {}
        static = tuple((name, make_hashable(value)) for name, value in attributes.items())
        with prefix_errors(self.name):
            operands = _unify_targets(operands)
            if is_concrete(operands, grids) and not recording.is_capturing():
                _check_call(_CallKey(self, operands, grids, static))
                # Without 64-bit types, `jit` would narrow a NumPy int64 bias.
                has_int64 = any(getattr(leaf, "dtype", None) == np.int64 for leaf in jax.tree.leaves(operands))
                with jax.enable_x64(has_int64):
                    return _apply_compiled(self, static, operands, grids)
            result = _apply_operator(self, static, operands, grids)
        return recording.record_call(self.name, static, operands, result) if recording.is_capturing() else result


def _apply_operator(operator: Operator, static: tuple, operands: tuple, grids: dict) -> Any:
    return operator.exact(*operands, **grids, **dict(static))


_apply_compiled = jax.jit(_apply_operator, static_argnums=(0, 1))


def _unify_targets(operands: tuple) -> tuple:
    """Gives every operand the one non-default target among them. Weights usually have the default."""
    targets = {x.target for x in operands if isinstance(x, QArray)} - {DEFAULT_TARGET}
    require(len(targets) <= 1, f"the operands are for different builds: {' and '.join(sorted(map(str, targets)))}")
    target = targets.pop() if targets else DEFAULT_TARGET
    return tuple(replace(x, target=target) if isinstance(x, QArray) and x.target != target else x for x in operands)


def get_target(operands: tuple) -> Target:
    """Returns the target of the first quantized operand, or the default."""
    return next((x.target for x in operands if isinstance(x, QArray)), DEFAULT_TARGET)


def get_bit_widths(name: str, *operands: Any) -> tuple[int, ...]:
    """Returns the widths of the quantized values that the operator `name` takes on the target of `operands`."""
    return (8, 16) if "int16" in OPERATORS[name].get_dtypes(get_target(operands)) else (8,)


def _get_shape_and_dtype(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(np.shape(x), getattr(x, "dtype", type(x)))


class _CallKey:
    """The shapes and quantization parameters of a call with concrete operands, as a cache key."""

    def __init__(self, operator: Operator, operands: tuple, grids: dict, static: tuple) -> None:
        self.operator = operator
        self.static = static
        self.target = get_target(operands)
        operand_grids = [getattr(x, "grid", None) for x in operands]
        self.grids = jax.tree.map(np.asarray, (grids, operand_grids))
        data = [x.codes if isinstance(x, QArray) else x for x in operands]
        self.shapes = jax.tree.map(_get_shape_and_dtype, data)
        leaves, treedef = jax.tree.flatten(self.grids)
        grid_bytes = tuple(leaf.tobytes() for leaf in leaves)
        self.key = (operator, static, self.target, treedef, grid_bytes, tuple(self.shapes))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _CallKey) and self.key == other.key


@functools.lru_cache(1024)
def _check_call(call: _CallKey) -> None:
    """Traces a call with concrete scales so that their checks run, because compiled code cannot raise."""
    output_grids, operand_grids = call.grids

    def apply_to_data(data: list) -> None:
        pairs = zip(data, operand_grids, strict=True)
        operands = tuple(x if grid is None else QArray(x, grid, target=call.target) for x, grid in pairs)
        _apply_operator(call.operator, call.static, operands, output_grids)

    with jax.enable_x64(True):
        jax.eval_shape(apply_to_data, call.shapes)


def _bind_arguments(bind: Callable[..., inspect.BoundArguments], operands: tuple, attributes: dict) -> Any:
    try:
        arguments = bind(*operands, **attributes)
    except TypeError as error:
        raise HeliajaxError(str(error)) from None
    arguments.apply_defaults()
    return arguments


def _make_public_signature(definition: Callable[..., Any], category: Category) -> inspect.Signature:
    """Returns the signature of `definition` with the types that callers pass and receive, for `help()`."""
    signature = inspect.signature(definition)
    overloads = [inspect.signature(function) for function in get_overloads(definition)]
    if not overloads:
        return signature if category == "custom" else signature.replace(return_annotation=QArray)
    parameters = []
    for name, parameter in signature.parameters.items():
        annotation = _join_types([overload.parameters[name].annotation for overload in overloads])
        parameters.append(parameter.replace(annotation=annotation))
    result_type = _join_types([overload.return_annotation for overload in overloads])
    return inspect.Signature(parameters, return_annotation=result_type)


def _join_types(types: list[Any]) -> Any:
    return functools.reduce(lambda union, member: union | member, dict.fromkeys(types))


def register_operator(
    definition: Callable[..., Any],
    category: Category,
    exact: Callable[..., Any],
    real: Callable[..., Any] | None,
    **properties: Unpack[Properties],
) -> Callable[..., Any]:
    """Registers an operator under the name of `definition`, and returns a function with its signature and docstring.

    `exact` and `real` receive the operands by position and the attributes by keyword, with defaults filled in.
    """
    signature = _make_public_signature(definition, category)

    def call_exact(*operands: Any, **attributes: Any) -> Any:
        arguments = _bind_arguments(signature.bind, operands, attributes)
        result = exact(*arguments.args, **arguments.kwargs)
        # The operator's own checks come first because their messages are more specific.
        operator.require_supported(arguments.args)
        return result

    def call_real(*operands: Any, **attributes: Any) -> Any:
        assert real is not None
        arguments = _bind_arguments(signature.bind_partial, operands, attributes)
        float_attributes = {name: value for name, value in arguments.kwargs.items() if name != "out"}
        return real(*arguments.args, **float_attributes)

    operator = OPERATORS[definition.__name__] = Operator(
        name=definition.__name__,
        category=category,
        signature=signature,
        exact=call_exact,
        real=None if real is None else call_real,
        **properties,
    )

    @functools.wraps(definition)
    def call_operator(*operands: Any, **attributes: Any) -> Any:
        arguments = signature.bind(*operands, **attributes)
        arguments.apply_defaults()
        return operator(*arguments.args, **arguments.kwargs)

    annotations = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    call_operator.__annotations__ = annotations | {"return": signature.return_annotation}
    call_operator.__dict__["__signature__"] = signature
    return call_operator
