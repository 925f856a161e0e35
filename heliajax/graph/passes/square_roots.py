"""Rules that compute standard deviations and norms with the device's inverse square root.

A sum of squares spans too many magnitudes for a table of int8 values, whereas the operators around an inverse
square root get 16 bits.
"""

from heliajax.graph.passes.folding import LAYOUT_OPERATORS, apply_layout, get_scale_and_shift
from heliajax.graph.passes.rewriting import IsShared
from heliajax.graph.value import Value, make_elementwise, make_reshape

# A lower bound or an addend up to this only keeps a root or a quotient finite.
_MAX_EPSILON = 1e-5


def _remove_guard(x: Value) -> Value:
    """Returns the non-negative `operand` if `x` is `operand + epsilon` or `maximum(operand, epsilon)`, or else `x`."""
    if x.op == "activation" and x.attributes["activation"] == "relu":
        return x.args[0]
    if x.op == "affine":
        scale, shift = get_scale_and_shift(x)
        if (scale == 1).all() and shift.size == 1 and 0 < shift.item() <= _MAX_EPSILON:
            return x.args[0]
    if x.op == "maximum":
        for operand, bound in (x.args, x.args[::-1]):
            if bound.constant and bound.size == 1 and 0 < bound.array.item() <= _MAX_EPSILON:
                return make_reshape(operand, x.shape)
    return x


def _is_sum_of_squares(x: Value) -> bool:
    """Returns whether `x` is a sum or a mean of squares, with factors and addends that are not negative."""
    has_reduction = False
    while x.op in ("affine", "reshape", "sum", "mean"):
        if x.op == "affine" and any((constant < 0).any() for constant in get_scale_and_shift(x)):
            return False
        has_reduction |= x.op in ("sum", "mean")
        x = x.args[0]
    return has_reduction and (x.op == "squared_difference" or (x.op == "mul" and x.args[0] is x.args[1]))


def _invert_root(x: Value) -> Value | None:
    """Returns `1 / x` if `x` is a square root, possibly followed by layout changes and by an epsilon."""
    x = _remove_guard(x)
    if x.op in LAYOUT_OPERATORS:
        inverse = _invert_root(x.args[0])
        return inverse and apply_layout(x, inverse)
    return make_elementwise("rsqrt", x.args[0]) if x.op == "sqrt" else None


def convert_guarded_quotient(y: Value, is_shared: IsShared) -> Value | None:
    """Turns `a / maximum(sqrt(b), epsilon)` and `a / (sqrt(b) + epsilon)` into `a * rsqrt(b)`, which is finite at 0."""
    inverse = _invert_root(y.args[1]) if y.op == "div" else None
    return inverse and make_elementwise("mul", y.args[0], inverse)


def expand_root_of_sum(y: Value, is_shared: IsShared) -> Value | None:
    """Turns the square root of a sum of squares into `x * rsqrt(x)`. A negative `x` would fail on the device."""
    if y.op != "sqrt":
        return None
    radicand = y.args[0] if _is_sum_of_squares(y.args[0]) else _remove_guard(y.args[0])
    if not _is_sum_of_squares(radicand):
        return None
    return make_elementwise("mul", radicand, make_elementwise("rsqrt", radicand))
