"""The integer kernels of TFLite Micro on Cortex-M as exact, differentiable JAX functions.

The public names are listed in `__init__.pyi` and imported on first use, so that the command line
starts without JAX and inference without Flax.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
