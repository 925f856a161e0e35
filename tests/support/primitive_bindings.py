"""Binds the reference vectors in `primitives/` to the public functions. The keys of a case are argument names."""

import inspect

import numpy as np

from heliajax import kernels, quant
from tests.support.operator_bindings import bind_kernel

QUANT_FUNCTIONS = """
    arm_nn_requantize arm_requantize_mve arm_requantize_mve_pred arm_nn_requantize_s64 REDUCE_MULTIPLIER
    arm_nn_doubling_high_mult arm_nn_doubling_high_mult_no_sat arm_nn_divide_by_power_of_two
    arm_divide_by_power_of_two_mve arm_nn_nonneg_divide_by_pot_s32 arm_nn_divide_by_power_of_two_s16
    arm_nn_mult_by_power_of_two arm_nn_exp_on_negative_values arm_nn_one_over_one_plus_x_for_x_in_0_1
    arm_nn_sqrdmulh_s16 arm_nn_sat_lshift_s16 arm_q7_to_q15_with_offset
"""
INTEGER_KERNELS = """
    arm_nn_mat_mult_nt_t_s8 arm_nn_mat_mult_nt_t_s4 arm_nn_mat_mult_s8 arm_nn_mat_mul_core_4x_s8
    arm_nn_mat_mul_core_1x_s8 arm_nn_mat_mul_core_1x_s4 arm_nn_mat_mult_nt_t_s16 arm_nn_mat_mult_kernel_s16
    arm_nn_mat_mult_kernel_s8_s16 arm_nn_mat_mult_kernel_row_offset_s8_s16 arm_nn_mat_mult_kernel_s4_s16
    arm_nn_mat_mult_nt_t_s8_s32 arm_nn_vec_mat_mult_t_s8 arm_nn_vec_mat_mult_t_s4 arm_nn_vec_mat_mult_t_svdf_s8
    arm_nn_vec_mat_mult_t_per_ch_s8 arm_nn_vec_mat_mult_t_s16 arm_nn_vec_mat_mult_t_s16_s16
    arm_nn_depthwise_conv_nt_t_s8 arm_nn_depthwise_conv_nt_t_padded_s8 arm_nn_depthwise_conv_nt_t_s4
    arm_nn_depthwise_conv_nt_t_s16 arm_nn_depthwise_conv_s8_core arm_nn_vec_mat_mul_result_acc_s8_s16
    arm_nn_vec_mat_mul_result_acc_s16 arm_nn_transpose_conv_row_s8_s32 arm_elementwise_mul_s16_s8
    arm_elementwise_mul_s16_batch_offset arm_elementwise_mul_acc_s16 arm_nn_softmax_common_s8
"""
FLOAT_KERNELS = """
    arm_nn_activation_f32 arm_nn_activation_f16 arm_hard_swish_f32 arm_hard_swish_f16 arm_prelu_f32 arm_prelu_f16
"""


def get_python_name(c_name):
    return c_name.lower().removeprefix("arm_").removeprefix("nn_")


def view_as_floats(case):
    """Returns `case` with its unsigned arrays, which hold bit patterns, viewed as floats."""
    return {name: x.view(np.dtype(f"f{x.itemsize}")) if x.dtype.kind == "u" else x for name, x in case.items()}


def call_interleaved_kernel(case, target):
    """Calls the kernel with the layout of `lhs` that the core expects: call_interleaved_kernel on the M55."""
    case = dict(case)
    lhs_interleaved = case.pop("lhs_interleaved")
    if target.core == "m55":
        case["lhs"] = lhs_interleaved
    return {"": kernels.mat_mult_nt_interleaved_t_even_s4(**case, target=target)}


def call_sqdmulh_instruction(case, target):
    """Derives VQDMULH, which the vectors record, from the C function: an inexact negative product is 1 lower."""
    product = case["a"].astype(np.int32) * case["b"].astype(np.int32)
    is_rounded_up = (product < 0) & (product % 2**15 != 0)
    return {"": quant.sqdmulh_s16(**case) - is_rounded_up.astype(np.int16)}


def bind_support_kernel(kernel):
    # A kernel that forwards `**options` to another takes `target`, although its signature does not list it.
    if "options" in inspect.signature(kernel).parameters:
        return lambda case, target: {"": kernel(**case, target=target)}
    return bind_kernel(kernel)


BINDINGS = {
    **{name: bind_kernel(getattr(quant, get_python_name(name))) for name in QUANT_FUNCTIONS.split()},
    **{name: bind_support_kernel(getattr(kernels, get_python_name(name))) for name in INTEGER_KERNELS.split()},
    **{name: bind_kernel(getattr(kernels, get_python_name(name)), view_as_floats) for name in FLOAT_KERNELS.split()},
    "arm_nn_mat_mult_nt_interleaved_t_even_s4": call_interleaved_kernel,
    "arm_nn_sqdmulh_s16": call_sqdmulh_instruction,
}
