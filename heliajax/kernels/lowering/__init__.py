"""How the arithmetic is given to XLA. Every speed optimization is in this package, with the bound that makes it exact.

Accumulators are int32 and wrap as the device's do, unless `use_int64` asks for exact int64 ones. Call these functions
with 64-bit types enabled. Arguments that are NumPy arrays are constants of a loaded model, and whatever depends only
on them is computed once, while tracing.
"""

from heliajax.kernels.lowering.convolution import convolve, convolve_depthwise
from heliajax.kernels.lowering.layout import (
    add_barrier,
    hoist_loop_invariants,
    map_flattened_rows,
    materialize,
    materialize_rows,
)
from heliajax.kernels.lowering.products import matmul
from heliajax.kernels.lowering.reductions import divide_by_counts, reduce_axes, reduce_per_channel, reduce_windows
from heliajax.kernels.lowering.rounding import requantize
from heliajax.kernels.lowering.scatter import pool_floats
from heliajax.kernels.lowering.schedule import add_control_dependency, materialize_residual
