"""Converts printed numbers to the values of a tensor."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal, NoReturn

import numpy as np

from heliajax.errors import HeliajaxError, require
from heliajax.quant import Grid

Notation = Literal["decimal", "unsigned", "hex"]

_DECIMAL = r"[+-]?(?:(?:\d{1,50}(?:\.\d{0,160})?|\.\d{1,160})(?:e[+-]?\d{1,3})?f?|nan|inf(?:inity)?)"
_NUMBER = re.compile(rf"(?i){_DECIMAL}|0x[\da-f]{{1,16}}|true|false", re.ASCII)
_HEX = re.compile(r"(?i)(?:0x)?[\da-f]{1,16}", re.ASCII)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")
# `(5)` stays one token, which is not a number: a spreadsheet means -5 by it.
_TOKEN = re.compile(r"\([\d.]{1,30}\)|[^\s,;|(){}\[\]\"'`]+")
_BOOLEANS = {"true": "1", "false": "0"}

DECIMAL_COMMA_NUMBER = re.compile(r"[+-]?\d{1,50}(?:,\d{1,160})?(?:[eE][+-]?\d{1,3})?")


def split_tokens(text: str) -> list[str]:
    """Returns the items of a list, without separators and brackets."""
    if "," in text:
        # Between semicolons, tabs or quotes, a comma is a decimal comma: `0,5;1,25`.
        cells = [cell.strip() for cell in re.split(r'[;\t"]', text) if cell.strip()]
        is_delimited = len(cells) > 1 or (cells and '"' in text)
        if is_delimited and all(map(DECIMAL_COMMA_NUMBER.fullmatch, cells)):
            return [cell.replace(",", ".") for cell in cells]
    return _TOKEN.findall(text)


def is_number(token: str, notation: Notation) -> bool:
    """Returns whether `token` is a number in `notation`."""
    return (_HEX if notation == "hex" else _NUMBER).fullmatch(token) is not None


def reject_token(line_number: int, token: str) -> NoReturn:
    """Raises for a token in a list of numbers that is not a number."""
    advice = "; for hexadecimal without 0x, use --notation hex" if _HEX.fullmatch(token) else ""
    raise HeliajaxError(f"line {line_number}: {token[:40]!r} is in a list of numbers but is not a number{advice}")


@dataclass(frozen=True)
class NumberParser:
    """Parses the printed numbers `tokens`. `line_numbers` has the line of each, for error messages."""

    tokens: list[str]
    line_numbers: list[int]
    notation: Notation

    def parse_values(self, dtype: np.dtype, source_qparams: Grid | None) -> np.ndarray:
        """Returns a flat array. `source_qparams` are those from which a float tensor was dequantized."""
        if self.notation == "hex" or all(token[:2] in ("0x", "0X") for token in self.tokens):
            return self._parse_bit_patterns(dtype)
        if dtype.kind == "f":
            return self._parse_floats(dtype, source_qparams)
        if len(self.tokens) > 1 and all(len(token) == 2 and token.isdigit() for token in self.tokens):
            for token in self.tokens:
                if token.startswith("0"):
                    self._reject(token, "looks hexadecimal; use --notation hex, or print no leading zeros")
        all_have_points = all("." in token for token in self.tokens)
        return self._map_tokens(lambda token: self._parse_integer(token, dtype, all_have_points), dtype)

    def _map_tokens(self, convert: Callable[[str], object], dtype: np.typing.DTypeLike) -> np.ndarray:
        values = {token: convert(token) for token in dict.fromkeys(self.tokens)}
        return np.array([values[token] for token in self.tokens], dtype)

    def _reject(self, token: str, reason: str) -> NoReturn:
        line_number = self.line_numbers[self.tokens.index(token)]
        raise HeliajaxError(f"line {line_number}: {token[:40]} {reason}")

    def _parse_decimal(self, token: str) -> Decimal:
        text = token.lower()
        if text.startswith("0x"):
            self._reject(token, "is hexadecimal among decimal numbers; print all numbers in one notation")
        if not text.endswith("inf"):
            text = text.removesuffix("f")
        return Decimal(_BOOLEANS.get(text, text))

    def _parse_integer(self, token: str, dtype: np.dtype, all_have_points: bool) -> int:
        number = self._parse_decimal(token)
        if not all_have_points and _THOUSANDS.fullmatch(token):
            self._reject(token, "may have a thousands separator or a decimal point; write integers without either")
        if not number.is_finite() or number != number.to_integral_value():
            self._reject(token, f"is not a whole number; print the {dtype} values, not dequantized values")
        if self.notation == "unsigned" and number >= 0:
            return self._reinterpret_bits(token, int(number), dtype)
        minimum, maximum = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not minimum <= number <= maximum:
            fits_unsigned = 0 < number <= maximum - minimum
            advice = "; if the board prints unsigned values, use --notation unsigned" if fits_unsigned else ""
            self._reject(token, f"is outside {dtype}'s range [{minimum}, {maximum}]{advice}")
        return int(number)

    def _reinterpret_bits(self, token: str, bits: int, dtype: np.dtype) -> int:
        """Returns the value of a bit pattern, which `printf` may have sign-extended to 32 or 64 bits."""
        modulus = 2 if dtype.kind == "b" else 2 ** (8 * dtype.itemsize)
        is_signed = dtype.kind == "i"
        if bits < modulus:
            return bits - modulus if is_signed and bits >= modulus // 2 else bits
        for extended_modulus in (2**32, 2**64):
            if is_signed and extended_modulus - modulus // 2 <= bits < extended_modulus:
                return bits - extended_modulus
        self._reject(token, f"does not fit in {dtype}")

    def _parse_bit_patterns(self, dtype: np.dtype) -> np.ndarray:
        are_bytes = all(len(token.lower().removeprefix("0x")) == 2 for token in self.tokens)
        if are_bytes and dtype.itemsize > 1:
            byte_count = len(self.tokens)
            require(byte_count % dtype.itemsize == 0, f"{byte_count} bytes are not a whole number of {dtype} values")
            return self._map_tokens(lambda token: int(token, 16), np.uint8).view(dtype)
        integer_dtype = np.dtype(f"u{dtype.itemsize}") if dtype.kind == "f" else dtype

        def parse_hex(token: str) -> int:
            return self._reinterpret_bits(token, int(token, 16), integer_dtype)

        return self._map_tokens(parse_hex, integer_dtype).view(dtype)

    def _get_resolution(self, token: str) -> float:
        """Returns the weight of the last printed digit."""
        exponent = self._parse_decimal(token).as_tuple().exponent
        return 10.0 ** min(exponent, 0) if isinstance(exponent, int) else 0.0

    def _parse_floats(self, dtype: np.dtype, source_qparams: Grid | None) -> np.ndarray:
        """Restores a dequantized value that was printed with few digits, if only one value has those digits."""
        with np.errstate(all="ignore"):
            printed = self._map_tokens(lambda token: float(self._parse_decimal(token)), np.float64)
            values = printed.astype(dtype)
            if source_qparams is None:
                return values
            resolutions = self._map_tokens(self._get_resolution, np.float64)
            nearest = source_qparams.dequantize(source_qparams.quantize(values))
            restored = np.where(np.abs(nearest - printed) <= 0.5001 * resolutions, nearest, values)
        # `%g` drops trailing zeros, so the longest number shows the precision.
        if resolutions.min() > source_qparams.scale and not np.array_equal(nearest, values):
            token = self.tokens[np.argmax(nearest != values)]
            self._reject(token, f"has too few digits for the scale {source_qparams.scale:g}; print floats with %.9g")
        return restored
