"""A Flax NNX module or a JAX function as a source of `from_float`."""

import inspect
from collections.abc import Callable

import numpy as np
from flax import nnx

from heliajax.errors import require
from heliajax.graph.frontends.jaxpr_walker import CallSite
from heliajax.nn.importing.function_source import FloatFunction, FunctionSource
from heliajax.nn.layer import Layer
from heliajax.quant.array_types import Array


def _compute_fingerprint(x: Array) -> bytes:
    """Returns a key that stays the same when a kernel is reshaped, transposed or flipped."""
    return np.sort(np.asarray(x, np.float32), None).tobytes()


def _get_module(source: FloatFunction) -> nnx.Module | None:
    """Returns the NNX module that `source` is, or is a method of."""
    owner = getattr(source, "__self__", source)
    return owner if isinstance(owner, nnx.Module) else None


def _make_layer_namer(module: nnx.Module | None) -> Callable[[CallSite], str]:
    """Returns a function that names a layer by the path of its kernel in `module`, or else by its name scope."""
    paths_by_fingerprint: dict[bytes, str] = {}
    if module is not None:
        for path, parameter in nnx.to_flat_state(nnx.state(module, nnx.Param)):
            layer_path = path[:-1] if path[-1] == "kernel" else path
            paths_by_fingerprint.setdefault(_compute_fingerprint(parameter[...]), ".".join(map(str, layer_path)))

    def get_layer_name(call: CallSite) -> str:
        for x in call.operands if paths_by_fingerprint else ():
            if isinstance(x, np.ndarray) and (name := paths_by_fingerprint.get(_compute_fingerprint(x))):
                return name
        # `jnp.einsum` puts its subscripts in the scope, and Linen starts it with the class of the whole model.
        scopes = [scope for scope in call.scope.split("/") if "->" not in scope and "," not in scope]
        return "/".join(scopes[1:] or scopes)

    return get_layer_name


def _make_inference_function(source: FloatFunction) -> FloatFunction:
    """Returns `source` as a pure function. A module is copied and put in `eval()` mode."""
    module = _get_module(source)
    if module is None:
        return source
    is_quantized = any(isinstance(submodule, Layer) for _, submodule in nnx.iter_modules(module))
    require(not is_quantized, "the module already has layers of heliajax.nn; train and convert it as it is")
    method_name = "__call__" if source is module else source.__name__
    copy = nnx.clone(module)
    copy.eval()
    graphdef, state = nnx.split(copy)
    return lambda *args, **kwargs: getattr(nnx.merge(graphdef, state, copy=True), method_name)(*args, **kwargs)


def _count_required_arguments(source: FloatFunction) -> int:
    try:
        parameters = inspect.signature(source).parameters.values()
    except ValueError:
        # A function of an extension module may have no signature.
        return 1
    return sum(entry.kind <= entry.POSITIONAL_OR_KEYWORD and entry.default is entry.empty for entry in parameters)


def read_jax_source(source: FloatFunction) -> FunctionSource:
    """Returns a function, an NNX module or a method of one as a pure function. The module is not changed."""
    return FunctionSource(
        _make_inference_function(source),
        _count_required_arguments(source),
        get_layer_name=_make_layer_namer(_get_module(source)),
    )
