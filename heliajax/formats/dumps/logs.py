"""Finds the lists of numbers in a serial log."""

import re

from heliajax.formats.dumps.lines import Lines, Prefix, find_head, mask_digits, parse_prefix, remove_prefix
from heliajax.formats.dumps.names import Names
from heliajax.formats.dumps.numbers import Notation, is_number, reject_token, split_tokens
from heliajax.formats.dumps.value_lists import ValueLists

# A spreadsheet's `#DIV/0!` and `#N/A` are not comments.
_COMMENT = re.compile(r"(?:^|\s)(?:#\s|#$|//).*|^#(?![A-Z/0]{1,8}[!?]|N/A).*|/\*.{0,200}?\*/")
_NUMPY_REPR = re.compile(r"\b(?:array|np\.\w{1,9})(?=\()|, ?dtype=\w{1,9}")
_BRACKETED_INDEX = r"(?:\[ {0,9}\d{1,18}(?:, ?\d{1,18}){0,7} ?\]){1,8}"
# An index, a size or a shape may stand between a label and its colon.
_LABEL_SUFFIX = re.compile(
    r"""[\"'`]?(?: ?\[[\d, x]{0,40}\](?= {0,9}[:=\[])| ?\([^()]{0,60}\)(?= {0,9}[:=])){0,6} *[:=]?"""
)
_ADDRESS = r"(?<!\S)(?:0x[\da-f]{1,16}|\d[\da-f]{0,15})"
_TRAILING_INDEX = re.compile(rf"(?i)(?:({_BRACKETED_INDEX}) {{0,9}}[:=]|({_ADDRESS})(?: <[^>]{{1,80}}>)?:)$")
_LEADING_WORDS = re.compile(r"\s*(?:[^\W\d][^\s,;]* +){1,20}")
_MISSING_VALUE = re.compile(r"(?i)\([\d.]+\)|[\d.]*\d-|#?n/a|#[a-z/0]{1,8}[!?]|null|none")
# A leading word, as in `shape: 1, 49, 10`, or two adjacent words.
_PROSE = re.compile(r"^\s*[^\W\d]{2}[^\s,;]* |[^\W\d]{2} {1,20}[^\W\d]{2}")
_TRAILING_REMARK = re.compile(r"\([^()]{0,40}[^\W\de][^()]{0,40}\)\s{0,9}$|(?<=\d)\.$")


def read_log(lines: Lines, names: Names, notation: Notation) -> ValueLists:
    """Returns the lists in a log. Each runs from its label over the following lines of numbers."""
    parser = _LogParser(names, notation)
    for line_number, line in lines:
        text = _NUMPY_REPR.sub("", _COMMENT.sub("", line))
        if not parser.parse_labelled_line(line_number, text):
            parser.parse_unlabelled_line(line_number, text)
    return parser.lists


class _LogParser:
    """Holds the list that lines of numbers continue, and the prefix of the line that started that list."""

    def __init__(self, names: Names, notation: Notation) -> None:
        self.names, self.notation = names, notation
        self.lists = ValueLists()
        self.current = self.lists.unnamed[""]
        self.current.is_list = True
        self.prefix: Prefix = ()

    def parse_labelled_line(self, line_number: int, text: str) -> bool:
        """Reads the values after each tensor label in a line. Returns whether the line starts a list."""
        labels = list(self.names.label_pattern.finditer(text))
        ends = [*(label.start() for label in labels[1:]), len(text)]
        starts_list = False
        for label, end in zip(labels, ends, strict=False):
            suffix = _LABEL_SUFFIX.match(text, label.end(), end)
            assert suffix, "every part of the pattern is optional"
            content = text[suffix.end() : end]
            tokens = self._parse_numbers(line_number, content)
            if tokens is None:
                number_count = sum(is_number(token, self.notation) for token in split_tokens(content))
                self.lists.mentions.append((label[0], line_number, number_count))
                continue
            if not starts_list:
                self.prefix = parse_prefix(text[: label.start()])
            starts_list = True
            index = re.search(_BRACKETED_INDEX, suffix[0])
            self.current = self.lists.named[label[0]]
            self.current.start_segment(index[0] if index else "")
            self.current.add_tokens(line_number, tokens)
        return starts_list

    def parse_unlabelled_line(self, line_number: int, text: str) -> None:
        """Continues the current list, or reads numbers under a heading that names no tensor."""
        content = remove_prefix(text, self.prefix)
        head = find_head(content) or self._find_leading_words(content)
        tokens = self._parse_numbers(line_number, content[len(head) :])
        if tokens is None:
            return
        heading, index = head, ""
        if match := _TRAILING_INDEX.search(head, max(len(head) - 200, 0)):
            heading, index = head[: match.start()], match[1] or match[2]
        if not heading.strip():
            if index:
                self.current.start_segment(index)
            self.current.add_tokens(line_number, tokens)
            return
        if not tokens and not (self.lists.named and len(heading.split()) == 1):
            return

        full_heading = text.removesuffix(content) + heading
        values = self.lists.unnamed[mask_digits(full_heading).strip().rstrip(":= ")[-120:]]
        values.start_segment(index)
        values.add_tokens(line_number, tokens)
        values.is_list |= len(tokens) != 1 or index.startswith("[")
        # One number, such as a timing, does not end the list that it interrupts.
        if len(tokens) != 1:
            self.current = values
            # The heading of an indexed line stays out of the prefix, since the next line's index follows it.
            self.prefix = parse_prefix(find_head(full_heading) if index else full_heading)

    def _find_leading_words(self, text: str) -> str:
        """Returns the heading of a list that has no colon, as in `scores 1 2 3`, or an empty string."""
        match = _LEADING_WORDS.match(text)
        if not match or any(is_number(word, "hex") or is_number(word, "decimal") for word in match[0].split()):
            return ""
        tokens = split_tokens(text[match.end() :])
        is_list = len(tokens) > 1 and all(is_number(token, self.notation) for token in tokens)
        return match[0] if is_list else ""

    def _parse_numbers(self, line_number: int, text: str) -> list[str] | None:
        """Returns the numbers in `text`, or `None` for prose. Raises for a list with a corrupted item."""
        tokens = split_tokens(text)
        invalid = [token for token in tokens if not is_number(token, self.notation)]
        if not invalid:
            return tokens
        without_remark = split_tokens(_TRAILING_REMARK.sub("", text, count=1))
        if all(is_number(token, self.notation) for token in without_remark):
            return without_remark

        looks_like_list = is_number(tokens[0], self.notation) or re.search("[,;\t]", text)
        mostly_numbers = looks_like_list and not _PROSE.search(text) and 2 * len(invalid) < len(tokens)
        has_missing_values = all(map(_MISSING_VALUE.fullmatch, invalid)) and re.search(r"\d", text)
        looks_hexadecimal = len(tokens) > 3 and all(len(token) == 2 and is_number(token, "hex") for token in tokens)
        if mostly_numbers or has_missing_values or looks_hexadecimal:
            reject_token(line_number, invalid[0])
        return None
