"""The product of two batches of matrices."""

from heliajax.errors import require
from heliajax.kernels.accumulate import compute_accumulator_bound
from heliajax.kernels.fully_connected import accumulate_matmul
from heliajax.ops.checks import require_symmetric, require_types
from heliajax.ops.decorators import requantizing_operator
from heliajax.ops.min_scales import compute_product_min_scale, require_summable
from heliajax.ops.registry import INT8_INT16, Prepared
from heliajax.ops.requantizers import compute_product_ratio, prepare_output
from heliajax.quant import Grid, QArray
from heliajax.quant.array_types import Array


def _orient_operands(a: Array, b: Array, adj_x: bool, adj_y: bool) -> tuple[Array, Array]:
    """Returns the operands as `[..., M, K]` and `[..., N, K]`."""
    shapes = f"the operands have shapes {a.shape} and {b.shape}"
    require(2 <= a.ndim <= 5 and 2 <= b.ndim <= 5, f"{shapes}; each must have two to five axes")
    lhs = a.swapaxes(-1, -2) if adj_x else a
    rhs = b if adj_y else b.swapaxes(-1, -2)
    lhs_depth, rhs_depth = lhs.shape[-1], rhs.shape[-1]
    require(lhs_depth == rhs_depth, f"{shapes}, so the summed axes have lengths {lhs_depth} and {rhs_depth}")
    return lhs, rhs


def _multiply_floats(a: Array, b: Array, adj_x: bool, adj_y: bool) -> Array:
    lhs, rhs = _orient_operands(a, b, adj_x, adj_y)
    return lhs @ rhs.swapaxes(-1, -2)


def _compute_min_scale(a: QArray, b: QArray, adj_x: bool = False, **_: object) -> Array:
    depth = a.shape[-1 - adj_x] if a.ndim >= 2 else 1
    # int16 accumulators have 48 bits, of which one product takes 31.
    require_summable(depth, 255**2 if a.bits == 8 else 2**14)
    return compute_product_min_scale(a, b) * depth


def _prepare_batch_matmul(a: QArray, b: QArray, *, out: Grid, **_: object) -> Prepared:
    require_types((8, 16), out, a=a, b=b)
    require_symmetric(a=a.grid, b=b.grid, out=out)
    return prepare_output(compute_product_ratio(a.scale, b.scale, out.scale, a.target), out, a.target)


@requantizing_operator(
    _multiply_floats,
    dtypes=INT8_INT16,
    access_pattern="other",
    is_float_importable=True,
    weight_operands=(0, 1),
    min_scale=_compute_min_scale,
    prepare=_prepare_batch_matmul,
)
def batch_matmul(a: QArray, b: QArray, *, out: Grid, adj_x: bool = False, adj_y: bool = False) -> Array:
    """Multiplies two batches of matrices. The leading axes broadcast.

    Args:
        a: int8 or int16 `QArray` `[..., M, K]`, of rank 2 to 5.
        b: `QArray` `[..., K, N]` of the same type, of rank 2 to 5.
        out: The output's scale, zero point and width.
        adj_x: Whether `a` is transposed: `[..., K, M]`.
        adj_y: Whether `b` is transposed: `[..., N, K]`.

    Returns:
        `a @ b`, as a `QArray` `[..., M, N]`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The device cannot compute the operator for these shapes, scales or zero points.
    """
    requantizer = _prepare_batch_matmul(a, b, out=out).requantizers["output"]
    lhs, rhs = _orient_operands(a.codes, b.codes, adj_x, adj_y)
    a_offset, b_offset = (-a.zero_point, -b.zero_point) if a.bits == 8 else (0, 0)
    accumulators = accumulate_matmul(lhs, rhs, a_offset, b_offset, a.bits == 16)
    return requantizer(accumulators, None, compute_accumulator_bound(lhs, lhs.shape[-1]))
