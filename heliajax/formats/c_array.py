"""Extracts a `.tflite` file from C or C++ source that defines it as an array of bytes, as `xxd -i` does."""

import functools
import re

from heliajax.errors import HeliajaxError, require
from heliajax.formats.tflite.schema import IDENTIFIER

C_SUFFIXES = frozenset({".c", ".cc", ".cpp", ".cxx", ".h", ".hh", ".hpp", ".inc"})

_LINE_CONTINUATION = re.compile(rb"\\\r?\n")
# String literals are matched so that a comment marker or a brace inside one is not interpreted.
_COMMENT_OR_STRING = re.compile(rb'//[^\r\n]*|/\*.*?(?:\*/|\Z)|"(?:[^"\\\n]|\\.)*+"?', re.DOTALL)
_BYTE_CAST = re.compile(rb"\((?:unsigned |signed )?(?:char|u?int8_t|byte)\)")
_INNERMOST_BRACES = re.compile(rb"\{([^{}]*+)(\}|\Z)")
_ELEMENT = re.compile(rb"[^,]*+,|[^,]++")
_INTEGER = re.compile(rb"([-+]?)(0[xX][0-9a-fA-F]{1,16}|0[0-7]{0,22}|[1-9][0-9]{0,19})[uUlL]*")
_DECLARATOR = re.compile(rb"\b(\w+)\s*\[\s*(\w*)\s*\]")
_MAX_DECLARATION_BYTES = 512


def decode_c_array(source: bytes) -> bytes:
    """Returns the bytes of the one array in `source` that holds a `.tflite` file. Other arrays are skipped.

    Raises:
        HeliajaxError: No array or several arrays hold a model, or the model's array is incomplete or malformed.
    """
    require(b"\0" not in source, "the file is not C source in ASCII or UTF-8; it holds NUL bytes")
    code = _LINE_CONTINUATION.sub(b"", source)
    code = _COMMENT_OR_STRING.sub(b" ", code)
    code = _BYTE_CAST.sub(b"", code)
    initializers = [match for match in _INNERMOST_BRACES.finditer(code) if _starts_with_model_header(match[1])]
    require(
        initializers,
        f"no array of bytes in the file has the identifier {IDENTIFIER.decode()} of a .tflite model;"
        " pass the file that defines the array, not a header that only declares it",
    )
    if len(initializers) > 1:
        names = ", ".join(_find_declarator(code, match.start())[0] for match in initializers[:8])
        raise HeliajaxError(f"the file defines {len(initializers)} models ({names}); put each in a file of its own")

    (initializer,) = initializers
    name, declared_size = _find_declarator(code, initializer.start())
    require(initializer[2], f"the array {name} has no closing brace; the file is truncated")
    data = _parse_elements(name, initializer[1])
    length_variable = re.search(rb"\b%b_(?:len|length|size)\s*=\s*(\d{1,12})[uUlL]*\s*;" % name.encode(), code)
    declared_length = int(length_variable[1]) if length_variable else declared_size
    require(
        declared_length is None or declared_length <= len(data),
        f"the array {name} has {len(data)} elements, but its declared length is {declared_length}; some are missing",
    )
    return data


@functools.lru_cache(4096)
def _parse_byte(element: bytes) -> int | None:
    """Returns an integer literal from -128 to 255 as an unsigned byte, or `None` for anything else."""
    match = _INTEGER.fullmatch(element)
    if not match:
        return None
    sign, digits = match.groups()
    is_octal = digits.startswith(b"0") and digits.isdigit()
    value = int(sign + digits, 8 if is_octal else 0)
    return value % 256 if -128 <= value <= 255 else None


def _starts_with_model_header(initializer: bytes) -> bool:
    identifier_elements = initializer.split(b",", 8)[4:8]
    return [_parse_byte(element.strip()) for element in identifier_elements] == list(IDENTIFIER)


def _parse_elements(name: str, initializer: bytes) -> bytes:
    data = bytearray()
    for match in _ELEMENT.finditer(initializer.rstrip()):
        element = match[0].removesuffix(b",").strip()
        value = _parse_byte(element)
        if value is None:
            text = element[:40].decode("ascii", "replace")
            raise HeliajaxError(f"element {len(data)} of {name} is {text!r}; it must be an integer from -128 to 255")
        data.append(value)
    return bytes(data)


def _find_declarator(code: bytes, brace_offset: int) -> tuple[str, int | None]:
    """Returns the name of the array whose initializer opens at `brace_offset`, and its size if that is a number."""
    preceding_code = code[max(brace_offset - _MAX_DECLARATION_BYTES, 0) : brace_offset]
    declarators = _DECLARATOR.findall(preceding_code.rpartition(b";")[2])
    if not declarators:
        return "unnamed", None
    name, size = declarators[-1]
    return name.decode(), int(size) if size.isdigit() else None
