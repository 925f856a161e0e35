"""Fixed-point primitives, scales and quantized tensors. A name is the C name without `arm_nn_`."""

from heliajax.quant.compare import (
    abs_f16h,
    clamp,
    clamp_f16h,
    clamp_propagate_nan_f16h,
    max,
    max_f16h,
    min,
    min_f16h,
    propagate_nan_f16h,
)
from heliajax.quant.fixed_point import (
    divide_by_power_of_two,
    divide_by_power_of_two_mve,
    doubling_high_mult,
    doubling_high_mult_mve,
    doubling_high_mult_no_sat,
    mult_by_power_of_two,
    nonneg_divide_by_pot_s32,
    reduce_multiplier,
    requantize,
    requantize_mve,
    requantize_mve_pred,
    requantize_s64,
    saturate,
)
from heliajax.quant.fixed_point_s16 import divide_by_power_of_two_s16, sat_lshift_s16, sqdmulh_s16, sqrdmulh_s16
from heliajax.quant.gradients import straight_through
from heliajax.quant.macros import (
    left_shift,
    mask_if_non_zero,
    mask_if_zero,
    nn_round,
    right_shift,
    round_up,
    select_if_non_zero,
    select_using_mask,
)
from heliajax.quant.packing import pack_int4, pack_q15x2_32x1, pack_s8x4_32x1, q7_to_q15_with_offset, unpack_int4
from heliajax.quant.parameters import Grid, dequantize, quantize
from heliajax.quant.qarray import QArray
from heliajax.quant.scales import quantize_multiplier
from heliajax.quant.shapes import (
    check_broadcast_required,
    cmsis_nn_dim_at,
    cmsis_nn_shape_product,
    get_nearest_neighbor,
    reduce_get_middle_block_from_arrays,
    size_add,
    size_mul,
)
from heliajax.quant.target import Target
from heliajax.quant.trainable import Trainable
from heliajax.quant.transcendental import (
    SQRT_S16_TABLEFREE_K0,
    SQRT_S16_TABLEFREE_K1,
    SQRT_S16_TABLEFREE_MAGIC,
    SQRT_S16_TABLEFREE_SHIFT,
    exp_on_negative_values,
    one_over_one_plus_x_for_x_in_0_1,
    sqrt_s16_tablefree_element,
)
