"""Generates the C sources for firmware: the model as an array, and a self-test."""

from collections.abc import Sequence
from string import Template

import numpy as np

from heliajax.formats import c_source
from heliajax.formats.tflite.arena import Arena

_SELFTEST_HEADER = Template("""\
#ifdef __cplusplus
extern "C" {
#endif

$macros

/* The size in bytes of each input and output of one sample. */
extern const size_t ${name}_input_bytes[${NAME}_INPUTS];
extern const size_t ${name}_output_bytes[${NAME}_OUTPUTS];

/* Runs one invocation, and returns 0 on success. Resets the model's state first if `reset` is not 0,
   copies each inputs[i] in, invokes, and points each outputs[i] at the result. */
typedef int (*${name}_run_fn)(void *context, int reset, const void *const inputs[], const void *outputs[]);

/* Appends `text` to the log. */
typedef void (*${name}_print_fn)(void *context, const char *text);

/* Runs every sample. Returns the number of output values that differ from the reference, which is 0 for a
   pass, or -1 if `run` fails. Unless `print` is NULL, it receives the outputs as text that `heliajax diff` reads. */
long ${name}_selftest(${name}_run_fn run, ${name}_print_fn print, void *context);

#ifdef __cplusplus
}
#endif""")

_SELFTEST_SOURCE = Template("""\
#include "${name}_selftest.h"

#include <math.h>
#include <string.h>

$arrays

const size_t ${name}_input_bytes[${NAME}_INPUTS] = {$input_bytes};
const size_t ${name}_output_bytes[${NAME}_OUTPUTS] = {$output_bytes};

static const void *const all_inputs[${NAME}_INPUTS] = {$inputs};

static const struct {
    const char *label;
    const void *values;
    size_t value_size;
    int is_signed;
} expected_outputs[${NAME}_OUTPUTS] = {$outputs};

/* Prints a little-endian value: a signed integer in decimal, and any other as its bits in hexadecimal. */
static void print_value(${name}_print_fn print, void *context, const unsigned char *bytes, size_t size, int is_signed)
{
    char text[24];
    char *start = text + sizeof text;
    const int is_negative = is_signed && bytes[size - 1] >= 128;
    const unsigned base = is_signed ? 10 : 16;
    const size_t min_digits = is_signed ? 1 : 2 * size;
    uint64_t value = is_negative ? UINT64_MAX : 0; /* Extends the sign. */

    for (size_t i = size; i > 0; i--)
        value = value << 8 | bytes[i - 1];
    if (is_negative)
        value = 0 - value;
    *--start = 0;
    for (size_t digit_count = 0; value != 0 || digit_count < min_digits; digit_count++) {
        *--start = "0123456789abcdef"[value % base];
        value /= base;
    }
    print(context, is_negative ? " -" : is_signed ? " " : " 0x");
    print(context, start);
}

long ${name}_selftest(${name}_run_fn run, ${name}_print_fn print, void *context)
{
    long mismatch_count = 0;

    for (size_t sample = 0; sample < ${NAME}_SAMPLES; sample++) {
        const void *inputs[${NAME}_INPUTS];
        const void *outputs[${NAME}_OUTPUTS] = {NULL};

        for (size_t i = 0; i < ${NAME}_INPUTS; i++)
            inputs[i] = (const unsigned char *)all_inputs[i] + sample * ${name}_input_bytes[i];
        if (run(context, sample == 0 || !${NAME}_STREAM, inputs, outputs) != 0)
            return -1;
        for (size_t i = 0; i < ${NAME}_OUTPUTS; i++) {
            const size_t output_size = ${name}_output_bytes[i];
            const size_t value_size = expected_outputs[i].value_size;
            const unsigned char *expected = (const unsigned char *)expected_outputs[i].values + sample * output_size;
            const unsigned char *actual = (const unsigned char *)outputs[i];

            if (actual == NULL)
                return -1;
            for (size_t offset = 0; offset < output_size; offset += value_size) {
                mismatch_count += memcmp(actual + offset, expected + offset, value_size) != 0;
                if (print == NULL)
                    continue;
                if (offset / value_size % 16 == 0) /* 16 values per line. */
                    print(context, offset == 0 ? expected_outputs[i].label : "\\n");
                print_value(print, context, actual + offset, value_size, expected_outputs[i].is_signed);
            }
            if (print != NULL)
                print(context, "\\n");
        }
    }
    return mismatch_count;
}""")

_MODEL_HEADER = Template("""\
#ifdef __cplusplus
extern "C" {
#endif

#define ${NAME}_MODEL_BYTES $size

/* An upper bound on arena_used_bytes(), for the target in the manifest. */
#define ${NAME}_ARENA_USED_BYTES $arena_total

/* The size for a tensor arena that is aligned to 16 bytes. It includes what AllocateTensors() needs temporarily. */
#define ${NAME}_ARENA_BYTES $arena_required

extern const uint8_t ${name}_model[${NAME}_MODEL_BYTES];

#ifdef __cplusplus
}
#endif""")


def generate_selftest_files(
    name: str, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray], stream: bool
) -> dict[str, bytes]:
    """Returns the self-test's header and source by file name. `inputs` and `outputs` are each `(N, *shape)`."""
    input_arrays = {f"input_{index}": array for index, array in enumerate(inputs)}
    output_arrays = {f"output_{index}": array for index, array in enumerate(outputs)}
    definitions = [c_source.format_array(symbol, array) for symbol, array in (input_arrays | output_arrays).items()]
    macros = {"samples": len(inputs[0]), "inputs": len(inputs), "outputs": len(outputs), "stream": int(stream)}
    fields = {
        "name": name,
        "NAME": name.upper(),
        "macros": "\n".join(c_source.format_macro(f"{name}_{key}", value) for key, value in macros.items()),
        "arrays": "\n\n".join(f"static {definition}" for definition in definitions),
        "inputs": ", ".join(input_arrays),
        "outputs": ", ".join(_format_expected_output(symbol, array) for symbol, array in output_arrays.items()),
        "input_bytes": ", ".join(str(array[0].nbytes) for array in inputs),
        "output_bytes": ", ".join(str(array[0].nbytes) for array in outputs),
    }
    return {
        f"{name}_selftest.h": c_source.encode_header(f"{name}_selftest", [_SELFTEST_HEADER.substitute(fields)]),
        f"{name}_selftest.c": c_source.encode_source(_SELFTEST_SOURCE.substitute(fields)),
    }


def generate_model_files(name: str, tflite: bytes, arena: Arena) -> dict[str, bytes]:
    """Returns, by file name, the header and source of `tflite` as an array, aligned as TFLite Micro requires."""
    declaration = _MODEL_HEADER.substitute(
        name=name,
        NAME=name.upper(),
        size=len(tflite),
        arena_total=arena.total_bytes,
        arena_required=arena.required_bytes,
    )
    array = c_source.format_array(f"{name}_model", np.frombuffer(tflite, np.uint8))
    definition = f"__attribute__((aligned(16))) {array}"
    return {
        f"{name}_model.h": c_source.encode_header(f"{name}_model", [declaration]),
        f"{name}_model.c": c_source.encode_source(f'#include "{name}_model.h"', "", definition),
    }


def _format_expected_output(symbol: str, array: np.ndarray) -> str:
    """Returns the initializer of one element of `expected_outputs`."""
    is_signed = int(array.dtype.kind == "i")
    return f'{{"{symbol}:", {symbol}, {array.itemsize}, {is_signed}}}'
