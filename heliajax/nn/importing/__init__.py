"""Trainable modules imported from float networks and from quantized models."""

from heliajax.nn.importing.conversion_report import ConversionReport
from heliajax.nn.importing.float_import import from_float
from heliajax.nn.importing.model_import import from_model
from heliajax.nn.importing.network import Network
from heliajax.nn.importing.sensitivities import Sensitivity, fit_flash, sensitivity
