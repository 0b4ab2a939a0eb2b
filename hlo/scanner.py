"""A cursor over HLO text that steps over white space and comments."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from hlo.errors import ParseError
from hlo.limits import MAX_NESTING

# Quantifiers are possessive throughout, so that no text makes a pattern backtrack.
NAME = r"[A-Za-z_][\w.-]*+"
STRING = r'"(?:[^"\\]++|\\[\s\S])*+"'
COMMENT = r"/\*(?:[^*]++|\*(?!/))*+\*/|//[^\n]*+"
SPACE = rf"(?:\s++|{COMMENT})*+"

_SPACE = re.compile(SPACE)
_NAME = re.compile(rf"%?({NAME})")
_PLAIN = r'[^"/(){}\[\]]'
# Innermost pairs are stepped over too: a tuple shape or a constant has thousands.
_TO_BRACKET = re.compile(
    rf"(?:{_PLAIN}++|\[{_PLAIN}*+\]|\{{{_PLAIN}*+\}}|{STRING}|{COMMENT}|/(?!\*))*+"
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_WORD = re.compile(rf'(?:[^\s,"/(){{}}\[\]]++|{STRING}|/(?![*/]))*+')
# Two kinds of value have spaces outside brackets: replica groups such as
# `mesh['x'=2,'y'=2], device_ids=(...) {'x'}`, and literals such as `s32[2]{0} {1, 2}`.
_SPACED_START = re.compile(r"[a-z]\w*+\[")
_GAP = re.compile(r", ?device_ids=| (?=[{(0-9-]|(?:true|false|nan|inf)\b)")


class Scanner:
    """Between calls, `position` is at the start of a token and `end` after the previous one."""

    def __init__(self, text: str, origin: str = "<text>"):
        self.text = text
        self.origin = origin
        self._depth = 0
        self.move_to(0)

    def move_to(self, position: int) -> None:
        self.end = position
        self.position = self._skip(_SPACE, position)

    @property
    def at_end(self) -> bool:
        return self.position == len(self.text)

    def at(self, token: str) -> bool:
        return self.text.startswith(token, self.position)

    def sees(self, pattern: re.Pattern[str]) -> bool:
        return pattern.match(self.text, self.position) is not None

    def accept(self, token: str) -> bool:
        is_there = self.at(token)
        if is_there:
            self.move_to(self.position + len(token))
        return is_there

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.expected(f"'{token}'")

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self.text, self.position)
        if match:
            self.move_to(match.end())
        return match

    def require(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        match = self.match(pattern)
        if not match:
            raise self.expected(what)
        return match

    def name(self, what: str) -> str:
        return self.require(_NAME, what)[1]

    def items(self, closer: str) -> Iterator[None]:
        """Stop at each item of a comma-separated list, then step over its closing bracket."""
        if self.accept(closer):
            return
        yield
        while self.accept(","):
            yield
        if not self.accept(closer):
            raise self.expected(f"',' or '{closer}'")

    def group(self) -> str:
        """The raw text from the bracket at the cursor to its partner, both included."""
        start = self.position
        self.move_to(self._group_end(start))
        return self.text[start : self.end]

    def value(self) -> str:
        """The raw text of an attribute's value, whatever its grammar."""
        text, start = self.text, self.position
        end = self._skip(_WORD, start)
        is_spaced = self.sees(_SPACED_START)
        while True:
            if text[end : end + 1] in _CLOSERS:
                end = self._skip(_WORD, self._group_end(end))
            elif is_spaced and (gap := _GAP.match(text, end)):
                end = self._skip(_WORD, gap.end())
            else:
                break
        if text.startswith('"', end):
            raise self.error("this string never ends; is the text cut off?", end)
        if end == start:
            raise self.expected("a value")
        self.move_to(end)
        return text[start:end]

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Count one level of recursion against the limit."""
        if self._depth == MAX_NESTING:
            raise self._too_deep(self.position)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def error(self, reason: str, position: int | None = None) -> ParseError:
        offset = self.position if position is None else position
        return ParseError(reason, self.text, offset, self.origin)

    def expected(self, what: str) -> ParseError:
        if self.at_end:
            return self.error(f"expected {what}, but the text ends; is it cut off?", self.end)
        if self.text.find("\n", self.position) < 0 and self.text.startswith("HloModule"):
            return self.error(f"expected {what} on the last line; is the text cut off?")
        return self.error(f"expected {what}")

    def _too_deep(self, position: int) -> ParseError:
        return self.error(f"nesting is past the limit of {MAX_NESTING} levels", position)

    def _skip(self, pattern: re.Pattern[str], position: int) -> int:
        match = pattern.match(self.text, position)
        return match.end() if match else position

    def _group_end(self, position: int) -> int:
        text, opened = self.text, []
        while True:
            character = text[position : position + 1]
            if character in _CLOSERS:
                opened.append(position)
                if len(opened) > MAX_NESTING:
                    raise self._too_deep(position)
            elif character == (closer := _CLOSERS[text[opened[-1]]]):
                opened.pop()
                if not opened:
                    return position + 1
            elif character in _CLOSERS.values():
                raise self.error(f"expected '{closer}'", position)
            else:
                raise self.error("this bracket never closes; is the text cut off?", opened[-1])
            position = self._skip(_TO_BRACKET, position + 1)
