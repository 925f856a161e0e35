"""The device's kernels as pure functions of integers. Each has its C name without the prefix `arm_` or `arm_nn_`."""

from heliajax.kernels.convolution import (
    convolve_wrapper_s4,
    convolve_wrapper_s8,
    convolve_wrapper_s16,
    depthwise_conv_wrapper_s4,
    depthwise_conv_wrapper_s8,
    depthwise_conv_wrapper_s16,
)
from heliajax.kernels.dispatch_predicates import (
    CONVERT_DW_CONV_WITH_ONE_INPUT_CH_AND_OUTPUT_CH_ABOVE_THRESHOLD,
    REVERSE_TCOL_EFFICIENT_THRESHOLD,
    Layer,
    convolve_1_x_n_padded_columns,
    convolve_1_x_n_padding_supported,
    convolve_1_x_n_s8_padding_supported,
    convolve_s8_groups_invalid,
    depthwise_conv_s8_planar_candidate,
    dw_conv_opt_dilation_supported,
    is_convolve_1_x_n,
    is_convolve_1x1,
    is_convolve_1x1_fast,
    is_convolve_s8_3x3_c16_s1,
    is_convolve_s8_small_cin,
    use_fast_dw_conv_s16_function,
)
from heliajax.kernels.elementwise import (
    elementwise_add_s8,
    elementwise_add_s16,
    elementwise_mul_s8,
    elementwise_mul_s16,
    maximum_s8,
    minimum_s8,
    relu6_s8,
)
from heliajax.kernels.float_activations import (
    activation_f16,
    activation_f32,
    hard_swish_f16,
    hard_swish_f32,
    prelu_f16,
    prelu_f32,
)
from heliajax.kernels.fully_connected import (
    batch_matmul_s8,
    batch_matmul_s16,
    fully_connected_per_channel_s8,
    fully_connected_s4,
    fully_connected_s8,
    fully_connected_s16,
)
from heliajax.kernels.kernel_selection import Route, route
from heliajax.kernels.lstm import (
    lstm_calculate_gate_s8_s16,
    lstm_calculate_gate_s16,
    lstm_step_s8,
    lstm_step_s16,
    lstm_unidirectional_s8,
    lstm_unidirectional_s16,
)
from heliajax.kernels.lstm_cell import LstmGate
from heliajax.kernels.matrix_products import (
    mat_mul_core_1x_s4,
    mat_mul_core_1x_s8,
    mat_mul_core_4x_s8,
    mat_mult_kernel_row_offset_s8_s16,
    mat_mult_kernel_s4_s16,
    mat_mult_kernel_s8_s16,
    mat_mult_nt_interleaved_t_even_s4,
    mat_mult_nt_t_1x1_out_s8,
    mat_mult_nt_t_s4,
    mat_mult_nt_t_s8,
    mat_mult_nt_t_s8_s32,
    mat_mult_s8,
    vec_mat_mult_t_per_ch_s8,
    vec_mat_mult_t_s4,
    vec_mat_mult_t_s8,
    vec_mat_mult_t_svdf_s8,
)
from heliajax.kernels.matrix_products_s16 import (
    mat_mult_kernel_s16,
    mat_mult_nt_t_s16,
    vec_mat_mul_result_acc_s8_s16,
    vec_mat_mul_result_acc_s16,
    vec_mat_mult_t_per_ch_s16,
    vec_mat_mult_t_s16,
    vec_mat_mult_t_s16_s16,
)
from heliajax.kernels.padding import pad_s8
from heliajax.kernels.patch_products import (
    depthwise_conv_nt_t_padded_s8,
    depthwise_conv_nt_t_s4,
    depthwise_conv_nt_t_s8,
    depthwise_conv_nt_t_s16,
    depthwise_conv_s8_core,
    depthwise_conv_s8_planar,
    transpose_conv_row_s8_s32,
)
from heliajax.kernels.pooling import avgpool_s8, avgpool_s16, max_pool_s8, max_pool_s16
from heliajax.kernels.reduction import mean_s8
from heliajax.kernels.sigmoid import activation_s16
from heliajax.kernels.softmax import softmax_s8, softmax_s8_s16, softmax_s16, softmax_u8
from heliajax.kernels.support_elementwise import (
    elementwise_mul_acc_s16,
    elementwise_mul_s16_batch_offset,
    elementwise_mul_s16_s8,
    softmax_common_s8,
)
from heliajax.kernels.svdf import svdf_s8, svdf_state_s16_s8
from heliajax.kernels.transpose_convolution import transpose_conv_wrapper_s8
