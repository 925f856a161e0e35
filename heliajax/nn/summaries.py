"""A table of a module's layers as the device will run them."""

from dataclasses import dataclass

import numpy as np
from flax import nnx

from heliajax.device import costs
from heliajax.device.defects.node_view import iterate_node_views
from heliajax.graph.saturation import find_saturation_targets
from heliajax.nn.calibration import calibrate
from heliajax.nn.conversion import convert
from heliajax.nn.modes import find_modules, use_integers
from heliajax.nn.ranges import Range
from heliajax.quant.array_types import Array

_HEADINGS = ("layer", "operator", "shape", "bits", "scale", "zero point", "saturated", "MACs", "weight bytes")
_ALIGNMENTS = "<<<>>>>>>"


@dataclass(frozen=True)
class Row:
    """One operator or input of the converted model.

    Attributes:
        name: The name of the output tensor.
        op: The name of the operator, or `"input"`.
        shape: The output's shape for one sample.
        bits: The output's bit width.
        weight_bits: The weights' bit width, if the operator has weights.
        scale: The output's scale.
        zero_point: The output's zero point.
        saturated: The fraction of outputs at an end of the range, other than at 0 or an activation's limit.
        macs: The multiply-accumulate operations for one sample.
        weight_bytes: The size of the operator's constants, including the bias.
    """

    name: str
    op: str
    shape: tuple[int, ...]
    bits: int
    weight_bits: int | None
    scale: float
    zero_point: int
    saturated: float
    macs: int
    weight_bytes: int


def _format_cells(row: Row) -> tuple[str, ...]:
    return (
        row.name,
        row.op,
        str(row.shape),
        f"{row.bits}x{row.weight_bits}" if row.weight_bits else str(row.bits),
        f"{row.scale:.3g}",
        str(row.zero_point),
        f"{row.saturated:.2%}",
        f"{row.macs:,}" if row.macs else "",
        f"{row.weight_bytes:,}" if row.weight_bytes else "",
    )


@dataclass(frozen=True)
class Summary:
    """The result of `summary`. It prints as a table.

    Attributes:
        rows: One row per input and operator, with the fields `name`, `op`, `shape`, `bits`, `weight_bits`, `scale`,
            `zero_point`, `saturated` (a fraction), `macs` and `weight_bytes`.
        macs: The multiply-accumulate operations for one sample.
        weight_bytes: The size of all constants. Shared weights count once.
    """

    rows: tuple[Row, ...]
    macs: int
    weight_bytes: int

    def __repr__(self) -> str:
        totals = ("total", "", "", "", "", "", "", f"{self.macs:,}", f"{self.weight_bytes:,}")
        lines = [_HEADINGS, *map(_format_cells, self.rows), totals]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        format_specs = [f"{alignment}{width}" for alignment, width in zip(_ALIGNMENTS, widths, strict=True)]
        return "\n".join("  ".join(map(format, cells, format_specs)).rstrip() for cells in lines)


def _clone_for_conversion(module: nnx.Module, batch: tuple[Array, ...]) -> nnx.Module:
    """Returns a copy in `eval()` and integer mode, calibrated on `batch` if it has seen no data."""
    ranges = find_modules(module, Range)
    copy = nnx.clone(module)
    copy.eval()
    use_integers(copy)
    if ranges and not any(observer.count[...] for observer in ranges):
        calibrate(copy, [batch])
    return copy


def summary(module: nnx.Module, *batch: Array) -> Summary:
    """Lists the shape, quantization parameters, saturation and cost of each operator other than reshapes.

    Args:
        module: A network in any mode. It is not changed. If it has seen no data, a copy is calibrated on `batch`.
        *batch: One array of shape `(samples, ...)` for each argument of the module. Saturation is measured on it.

    Returns:
        A `Summary`, which prints as a table.

    Raises:
        HeliajaxError: `convert` rejects the module.
    """
    model = convert(_clone_for_conversion(module, batch), *batch, optimize=False)
    graph = model.graph
    inputs = [tensor.quantize(x) if tensor.grid else x for tensor, x in zip(model.inputs, batch, strict=True)]
    values_by_name = model.trace(*inputs)
    saturated_codes = {
        index: np.compress(is_saturating, (grid.low, grid.high))
        for index, _, grid, is_saturating in find_saturation_targets(graph)
    }
    layers = {node.outputs[0]: layer for node, layer in iterate_node_views(graph, model.target) if node.op != "reshape"}

    rows, all_constants = [], set()
    for index in (*graph.inputs, *layers):
        name, tensor, layer = graph.names[index], graph.tensors[index], layers.get(index)
        if tensor.grid is None:
            continue
        macs = costs.count_macs(layer) if layer else 0
        constants = [operand for operand in layer.inputs if operand and operand.constant] if layer else []
        all_constants.update(constants)
        is_saturated = np.isin(values_by_name[name], saturated_codes.get(index, ()))
        rows.append(
            Row(
                name=name,
                op=layer.op if layer else "input",
                shape=tensor.shape,
                bits=tensor.grid.bits,
                weight_bits=constants[0].grid.bits if macs and constants and constants[0].grid else None,
                scale=float(tensor.grid.scale),
                zero_point=int(tensor.grid.zero_point),
                saturated=float(is_saturated.mean()),
                macs=macs,
                weight_bytes=sum(constant.nbytes for constant in set(constants)),
            )
        )
    return Summary(tuple(rows), sum(row.macs for row in rows), sum(constant.nbytes for constant in all_constants))
