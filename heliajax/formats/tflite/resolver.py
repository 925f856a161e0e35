"""Lists the operators that firmware must register to run a `.tflite` file."""

from heliajax.formats.tflite.operator_bindings import BINDINGS
from heliajax.formats.tflite.schema import BUILTIN_NAMES, schema
from heliajax.ops import OPERATORS

# The methods of `MicroMutableOpResolver` that are not "Add" and the operator's name in camel case.
_IRREGULAR_METHODS = {
    "BATCH_MATMUL": "AddBatchMatMul",
    "CUMSUM": "AddCumSum",
    "PADV2": "AddPadV2",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "AddUnidirectionalSequenceLSTM",
}


def list_builtins(data: bytes) -> list[str]:
    """Returns the sorted names of the operators in all subgraphs of a file that has been validated."""
    model = schema.Model.GetRootAs(data)
    opcode_indices: set[int] = set()
    for subgraph in map(model.Subgraphs, range(model.SubgraphsLength())):
        opcode_indices.update(subgraph.Operators(index).OpcodeIndex() for index in range(subgraph.OperatorsLength()))
    codes = [model.OperatorCodes(index) for index in opcode_indices if index < model.OperatorCodesLength()]
    numbers = {max(code.BuiltinCode(), code.DeprecatedBuiltinCode()) for code in codes}
    return sorted(BUILTIN_NAMES.get(number, f"OPERATOR_{number}") for number in numbers)


def _is_missing_upstream(builtin: str) -> bool:
    """Returns whether upstream TFLite Micro has no kernel for `builtin` in any type."""
    if builtin == "SQRT":
        # Upstream has a float kernel, which heliajax does not model.
        return False
    operators = [OPERATORS[binding.op] for binding in BINDINGS if binding.builtin == builtin]
    return bool(operators) and all(set(operator.litert_dtypes) == set(operator.dtypes) for operator in operators)


def _format_registration(builtin: str) -> str:
    method = _IRREGULAR_METHODS.get(builtin, "Add" + builtin.title().replace("_", ""))
    comment = "  // Upstream TFLite Micro lacks this operator." if _is_missing_upstream(builtin) else ""
    return f"resolver.{method}();{comment}"


def generate_resolver_code(names: list[str]) -> list[str]:
    """Returns the lines of C++ that register the builtin operators `names` with TFLite Micro."""
    return [f"tflite::MicroMutableOpResolver<{len(names)}> resolver;", *map(_format_registration, names)]
