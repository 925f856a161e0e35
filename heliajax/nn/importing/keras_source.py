"""A Keras 3 model or a `.keras` file as a source of `from_float`."""

import io
import os
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import jax

from heliajax.errors import HeliajaxError, require
from heliajax.graph.interface_names import list_leaf_names
from heliajax.nn.importing.function_source import FunctionSource, describe_shape_mismatch, matches_shape, require_extra


def is_keras_layer(source: object) -> bool:
    """Returns whether `source` is a Keras model or layer, without importing Keras."""
    return "keras" in sys.modules and isinstance(source, sys.modules["keras"].layers.Layer)


def _require_jax_backend(backend: str) -> None:
    require(
        backend == "jax",
        f"the Keras backend is {backend!r}; it must be 'jax'. Save the model with model.save('model.keras'), and"
        " convert that file in a process that has KERAS_BACKEND=jax in its environment",
    )


def load_keras_file(data: bytes) -> Any:
    """Returns the model in the contents of a `.keras` file, without running any code that the file holds."""
    require(zipfile.is_zipfile(io.BytesIO(data)), "the .keras file is truncated or damaged")
    require_extra("keras")
    if "keras" not in sys.modules:
        # Keras reads this once, when it is imported. Its default is TensorFlow, which may not be installed.
        _require_jax_backend(os.environ.setdefault("KERAS_BACKEND", "jax"))
    import keras
    from keras.src.saving.serialization_lib import SafeModeScope

    _require_jax_backend(keras.backend.backend())
    # `keras.config.enable_unsafe_deserialization()` overrides the argument `safe_mode`, but not the scope.
    with tempfile.TemporaryDirectory() as directory, SafeModeScope(True):
        path = Path(directory, "model.keras")
        path.write_bytes(data)
        try:
            return keras.saving.load_model(path, compile=False, safe_mode=True)
        except Exception as error:
            # Keras and h5py raise many types for a damaged file. The innermost error names the cause.
            cause: BaseException = error
            while cause.__context__:
                cause = cause.__context__
            summary = str(cause).partition(". ")[0][:200]
            raise HeliajaxError(
                f"Keras cannot load the file in safe mode: {summary}. If the model has custom or Lambda layers and you"
                " trust it, load it with keras.saving.load_model and pass the model"
            ) from error


def _list_input_names(declared_inputs: Any) -> tuple[str, ...]:
    """Returns the dictionary key of each input of a Functional model, or else the name that the user gave it."""
    names = (
        # Keras numbers an unnamed input by the count of tensors that the process has created.
        f"input_{position}" if tensor.name.startswith(("keras_tensor", "input_layer")) else tensor.name
        for position, tensor in enumerate(jax.tree.leaves(declared_inputs))
    )
    return list_leaf_names(declared_inputs, "input") or tuple(names)


def read_keras_source(model: Any) -> FunctionSource:
    """Returns a Keras model or layer as a function that runs it in inference mode and changes none of its variables."""
    keras = sys.modules["keras"]
    _require_jax_backend(keras.backend.backend())
    require(model.built, f"the Keras model {model.name} has no weights yet; build it or call it once")
    for layer in model._flatten_layers():
        require(
            not getattr(layer, "stateful", False),
            f"the layer {layer.name} has stateful=True; pass its state as an input and an output of the model",
        )
    trainable = [variable.value for variable in model.trainable_variables]
    non_trainable = [variable.value for variable in model.non_trainable_variables]

    def run_model(argument: Any) -> Any:
        outputs, _ = model.stateless_call(trainable, non_trainable, argument, training=False)
        return outputs

    def get_layer_path(scope: str) -> str:
        # `jnp.einsum` puts its subscripts in the scope, and `jax.vmap` its own name with parentheses.
        return "/".join(name for name in scope.split("/") if not set(name) & set(">,(")) or model.name

    # A subclassed model does not declare its inputs and outputs.
    if not isinstance(model, keras.Model) or not getattr(model, "inputs", None):
        return FunctionSource(lambda *xs: run_model(xs[0] if len(xs) == 1 else list(xs)), get_scope_name=get_layer_path)

    is_sequential = isinstance(model, keras.Sequential)
    declared_inputs = model.inputs[0] if is_sequential and len(model.inputs) == 1 else model.input
    tensors, input_tree = jax.tree.flatten(declared_inputs)
    input_names = _list_input_names(declared_inputs)
    layer_names = (model.layers[-1].name,) if is_sequential else tuple(model.output_names)
    has_unique_names = len(set(layer_names)) == len(model.outputs)

    def run_checked(*inputs: jax.Array) -> Any:
        for name, tensor, x in zip(input_names, tensors, inputs, strict=True):
            is_valid = matches_shape(x.shape[1:], tensor.shape[1:])
            require(is_valid, describe_shape_mismatch(name, x.shape, tensor.shape))
        return run_model(jax.tree.unflatten(input_tree, inputs))

    output_names = layer_names if has_unique_names else ()
    return FunctionSource(run_checked, len(tensors), input_names, output_names, get_scope_name=get_layer_path)
