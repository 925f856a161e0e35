"""A Griffe extension that gives the API page the public types of `hj.ops`, which the decorators determine."""

import inspect
import re

import griffe

from heliajax import ops


def format_type(annotation: object) -> str:
    """Returns an annotation as text without module names, except that of `jax.Array`."""
    return re.sub(r"\b(?:heliajax|numpy)\.(?:\w+\.)*", "", inspect.formatannotation(annotation))


class OperatorTypes(griffe.Extension):
    """Replaces the annotations of an operator's definition with those of the decorated function."""

    def on_function_instance(self, *, func: griffe.Function, **_: object) -> None:
        is_method = func.parent is not None and func.parent.is_class
        if is_method or not func.path.startswith("heliajax.ops.") or func.name not in ops.OPERATORS:
            return
        signature = ops.OPERATORS[func.name].signature
        func.returns = format_type(signature.return_annotation)
        for parameter in func.parameters:
            if parameter.kind is not griffe.ParameterKind.keyword_only:
                parameter.annotation = format_type(signature.parameters[parameter.name].annotation)
