from . import kernels as kernels
from . import quant as quant
from .errors import HeliajaxError as HeliajaxError
from .quant import Grid as Grid
from .quant import QArray as QArray
from .quant import Target as Target
