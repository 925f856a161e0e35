"""Flax NNX modules whose forward pass gives the device's integers."""

from heliajax.nn.activations import (
    ELU,
    GELU,
    Abs,
    HardSigmoid,
    HardSwish,
    LeakyReLU,
    PReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Tanh,
    clip,
    relu,
    relu6,
    sigmoid,
    tanh,
)
from heliajax.nn.arithmetic import Add, MatMul, Mean, Mul, Sub, Sum
from heliajax.nn.attention import MultiHeadAttention
from heliajax.nn.basic import Embed, Quantize, Requantize, constant
from heliajax.nn.calibration import calibrate, reestimate
from heliajax.nn.float_activations import FloatPReLU
from heliajax.nn.gru import GRU
from heliajax.nn.importing import ConversionReport, Network, Sensitivity, fit_flash, from_float, from_model, sensitivity
from heliajax.nn.joining import Concatenate, concatenate, maximum, minimum, stack
from heliajax.nn.layer_norm import LayerNorm, RMSNorm
from heliajax.nn.linear import BatchNorm, Conv, ConvTranspose, DepthwiseConv, Linear
from heliajax.nn.lstm import LSTM
from heliajax.nn.modes import freeze, learn_steps, unfreeze, use_floats, use_integers
from heliajax.nn.pooling import AvgPool, MaxPool, avg_pool, max_pool
from heliajax.nn.probabilities import LogSoftmax, Softmax, log_softmax, softmax
from heliajax.nn.ranges import Range, RangeStat
from heliajax.nn.shape_layers import Dropout, Flatten, Upsample, pad, resize
from heliajax.nn.summaries import Summary, summary
from heliajax.nn.svdf import SVDF
