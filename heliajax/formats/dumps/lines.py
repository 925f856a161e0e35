"""Splits text into lines, and removes the prefix that a logger puts on consecutive lines.

No logger is known by name. Two lines share a prefix if they start with the same words, digits aside.
"""

import codecs
import re

type Lines = list[tuple[int, str]]
type Prefix = tuple[str, ...]

_CONTROL_SEQUENCE = re.compile("\x1b\\[[0-9;?]{0,30}[A-Za-z]|[\x00-\x08\x1a\u200b\ufeff]")
# The minus sign and en dash of word processors, and the full-width forms of East Asian input methods.
_ASCII_FORMS = {0x2212: ord("-"), 0x2013: ord("-")} | {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_PREFIX_WORD = re.compile(r"(?:[\[(] {0,20})?[^\s,;|]+")
_MAX_PREFIX_LENGTH = 400
_HEAD = re.compile(
    r"""(?x) .* (?:
        [=>]
      | (?<!\d:\d\d) : (?!\d\d:\d\d)           # A colon that is not part of a time of day.
      | \d:\d\d:\d\d [^\s,;]{0,40}             # A time of day.
      | \] (?=\ {1,20}[-+\w])                  # A bracketed field before the values.
    )"""
)
# A word or a small integer. At the end of a prefix, it could as well be prose or the first value.
_PLAIN_WORD = re.compile(r"[^\W\d]+|\d{1,5}")


def split_lines(data: bytes) -> Lines:
    """Returns the lines that are not blank, numbered from 1, without terminal control sequences."""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    text = _CONTROL_SEQUENCE.sub("", data.decode(encoding, "replace")).translate(_ASCII_FORMS)
    lines = re.split(r"\r{1,2}\n|[\r\n]", text)
    return [(line_number, line) for line_number, line in enumerate(lines, 1) if line.strip()]


def find_head(text: str) -> str:
    """Returns the start of a line that cannot be values: up to the last `:`, `=`, `>`, time or bracketed field."""
    match = _HEAD.match(text)
    return match[0] if match else ""


def mask_digits(text: str) -> str:
    """Replaces each run of digits, with its padding inside a bracket, by `N`."""
    return re.sub(r"(?:(?<=[\[(]) {1,20})?\d+", "N", text)


def parse_prefix(text: str) -> Prefix:
    """Returns the words of `text`, as `remove_prefix` compares them."""
    return tuple(map(mask_digits, _PREFIX_WORD.findall(text[:_MAX_PREFIX_LENGTH])))


def remove_prefix(text: str, prefix: Prefix) -> str:
    """Removes the words at the start of `text` that it shares with `prefix`."""
    end = 0
    for word_count, (expected, word) in enumerate(zip(prefix, _PREFIX_WORD.finditer(text), strict=False), 1):
        if mask_digits(word[0]) != expected:
            break
        completes_prefix = word_count == len(prefix) and set(prefix) != {"N"}
        if completes_prefix or not _PLAIN_WORD.fullmatch(word[0]):
            end = word.end()
    return text[end:]
