"""Reads upstream MLIR, in its custom or generic syntax, into plain records.

xDSL's parser knows a fraction of the named ops, and none of IREE's. This one needs no grammar for
each op: it keeps an op's words in order, so it reads any op, and the importer picks what it needs.
The bodies of `name<...>`, where constants are, stay text until they are used.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from accc.runtime.errors import Error

_STRING = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"'
_VALUE = r"%[\w$.-]+"
_SPACE = re.compile(r"(?:\s+|//[^\n]*)*+")
_TOKEN = re.compile(
    rf"(?P<value>{_VALUE}(?:#\d+)?)|(?P<string>{_STRING})|(?P<symbol>@(?:{_STRING}|[\w$.-]+))"
    r"|(?P<number>0x[0-9a-fA-F]+|-?\d+(?:\.\d*(?:[eE][-+]?\d+)?)?)"
    r"|(?P<word>[#!]?[A-Za-z_][\w$.]*)|(?P<mark>->|=>|::|[-+*?:,=<>])"
)
_RESULTS = re.compile(rf"((?:{_VALUE}(?::\d+)?\s*,\s*)*{_VALUE}(?::\d+)?)\s*=(?!>)")
_NAME = re.compile(r'([a-z_]\w*\.[\w$.]+|(?:module|return|call)\b)|"(\w+\.[\w$.]+)"(?=\s*\()')
_ALIAS = re.compile(r"([#!][\w$.]+)\s*=")
_END = re.compile(r"[}^]|\{-#|\Z")
_DICTIONARY = re.compile(rf"\{{\s*(?:\}}|(?!return\b)(?:[A-Za-z_][\w$.]*|{_STRING})\s*[=,}}])")
# IREE's dynamic sizes after a type, which the tensor itself gives here.
_SIZES = re.compile(rf"\{{\s*{_VALUE}(?:#\d+)?(?:\s*,\s*{_VALUE}(?:#\d+)?)*\s*\}}")
_LABEL = re.compile(r"\^[\w$.-]+")
_ANGLES = re.compile(rf"{_STRING}|->|>=|<=|[<>]")
_RESOURCE = re.compile(rf'([\w$.-]+|{_STRING})\s*:\s*"0x([0-9a-fA-F]*)"')


class Ref(str):
    """The name of a value: `%x`, or `%x#1`."""


class Symbol(str):
    """The name of a function or a global, without its `@`."""


@dataclass(frozen=True)
class Text:
    value: str


class Bits(int):
    """A hexadecimal number, which for a float type gives its bits."""


@dataclass(frozen=True)
class Angled:
    """`name<body>`: a type, a constant, an affine map or a dialect's attribute."""

    name: str
    body: str


@dataclass(frozen=True)
class Typed:
    """`value : type`, as an attribute."""

    value: Any
    type: Any


@dataclass
class Block:
    """`parameters` are the words between the parentheses of its label."""

    parameters: list[Any] = field(default_factory=list)
    ops: list["Op"] = field(default_factory=list)


@dataclass(eq=False)
class Op:
    """`words` follow the op's name. What stands in brackets or parentheses is a list."""

    name: str
    results: list[Ref]
    line: int
    generic: bool
    words: list[Any] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    blocks: list[Block] = field(default_factory=list)
    location: Any = None

    @property
    def operands(self) -> list[Ref]:
        return refs(self.words)

    def after(self, keyword: str) -> Any:
        """The word that follows a keyword, or None."""
        return self.words[self.words.index(keyword) + 1] if keyword in self.words[:-1] else None

    def walk(self) -> Iterator["Op"]:
        yield self
        for block in self.blocks:
            for op in block.ops:
                yield from op.walk()


@dataclass(frozen=True)
class File:
    """`resources` holds the hexadecimal digits of each `dense_resource`."""

    ops: list[Op]
    aliases: dict[str, Any]
    resources: dict[str, str]


def flattened(words: list[Any]) -> Iterator[Any]:
    for word in words:
        yield from flattened(word) if isinstance(word, list) else [word]


def refs(words: list[Any]) -> list[Ref]:
    return [word for word in flattened(words) if isinstance(word, Ref)]


def read(text: str, name: str) -> File:
    try:
        return _Reader(text, name).file()
    except RecursionError:
        raise Error(f"{name} is not valid IR: it is nested too deeply") from None


def _unquoted(text: str) -> str:
    def escaped(match: re.Match[bytes]) -> bytes:
        code = match[1].decode()
        return bytes.fromhex(code) if code[1:] else {"n": b"\n", "t": b"\t"}.get(code, match[1])

    if not text.startswith('"'):
        return text
    return re.sub(rb'\\([0-9a-fA-F]{2}|["\\nt])', escaped, text[1:-1].encode()).decode(
        errors="replace"
    )


class _Reader:
    def __init__(self, text: str, name: str) -> None:
        self._text, self._name = text, name
        self._at = self._counted = 0
        self._line = 1
        self._file = File([], {}, {})
        self._advance(0)

    def file(self) -> File:
        while self._at < len(self._text):
            if self._take("{-#"):
                end = self._text.find("#-}", self._at)
                if end < 0:
                    self._fail("the resources are cut short")
                for match in _RESOURCE.finditer(self._text, self._at, end):
                    self._file.resources[_unquoted(match[1])] = match[2]
                self._advance(end + 3)
            elif alias := self._match(_ALIAS):
                holder = Op("", [], 0, False)
                self._words(holder)
                self._file.aliases[alias[1]] = holder.location or _attribute(holder.words)
            else:
                self._file.ops.append(self._op())
        return self._file

    def _advance(self, position: int) -> None:
        space = _SPACE.match(self._text, position)
        self._at = space.end() if space else position

    def _sees(self, pattern: re.Pattern[str]) -> bool:
        return pattern.match(self._text, self._at) is not None

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._text, self._at):
            self._advance(match.end())
        return match

    def _take(self, mark: str) -> bool:
        if found := self._text.startswith(mark, self._at):
            self._advance(self._at + len(mark))
        return found

    def _current_line(self) -> int:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def _fail(self, problem: str) -> NoReturn:
        rest = self._text[self._at : self._at + 30].partition("\n")[0]
        where = f"at {rest!r}" if rest else "at the end"
        raise Error(
            f"{self._name} is not valid IR: line {self._current_line()}, {where}: {problem}"
        )

    def _op(self) -> Op:
        line, results = self._current_line(), list[Ref]()
        if bound := self._match(_RESULTS):
            for group in bound[1].split(","):
                stem, _, count = group.strip().partition(":")
                if len(count) > 4:
                    self._fail("too many results")
                results += [Ref(f"{stem}#{i}" if i else stem) for i in range(int(count or 1))]
        name = self._match(_NAME) or self._fail("expected an op")
        op = Op(name[1] or name[2], results, line, name[2] is not None)
        if "." not in op.name:
            op.name = f"{'builtin' if op.name == 'module' else 'func'}.{op.name}"
        if op.name.endswith(".for") and not op.generic:  # its `%i =` starts no other op
            op.words.append(self._word(op))
        self._words(op)
        return op

    def _words(self, op: Op) -> None:
        """Read up to whatever starts the next op, or ends the block."""
        while not any(map(self._sees, (_END, _RESULTS, _NAME, _ALIAS))):
            word = self._word(op)
            if isinstance(word, dict):
                op.attributes |= word
            elif op.words[-1:] == ["loc"]:
                op.words.pop()
                op.location = word
            elif op.words[-1:] == ["="] and len(op.words) > 1 and type(op.words[-2]) is str:
                op.attributes[op.words[-2]] = word
                del op.words[-2:]
            elif word is not None:
                op.words.append(word)

    def _word(self, op: Op) -> Any:
        """One word. A region goes to the op, and gives None."""
        for opening, closing in ("()", "[]"):
            if self._take(opening):
                words = []
                while not self._take(closing):
                    if (word := self._word(op)) not in (",", None):
                        words.append(word)
                return words
        if self._match(_SIZES):
            return None
        if self._sees(_DICTIONARY):
            return self._dictionary(op)
        if self._take("{"):
            return self._region(op)
        token = self._match(_TOKEN) or self._fail("unexpected text, or an unclosed bracket")
        text = token[0]
        match token.lastgroup:
            case "value":
                return Ref(text.removesuffix("#0"))
            case "string":
                return Text(_unquoted(text))
            case "symbol":
                return Symbol(_unquoted(text[1:]))
            case "number" if text.startswith("0x"):
                return Bits(text, 16)
            case "number":
                return float(text) if "." in text or len(text) > 40 else int(text)
            case "word" if self._text.startswith("<", token.end()):
                return Angled(text, self._angled())
        return self._file.aliases.get(text, text)

    def _angled(self) -> str:
        start, depth = self._at, 0
        for mark in _ANGLES.finditer(self._text, start):
            if mark.end() - mark.start() == 1:
                depth += 1 if mark[0] == "<" else -1
                if not depth:
                    self._advance(mark.end())
                    return self._text[start + 1 : mark.start()]
        self._fail("this < is never closed")

    def _dictionary(self, op: Op) -> dict[str, Any]:
        entries = {}
        self._take("{")
        while not self._take("}"):
            key, words = self._word(op), []
            while not (self._take(",") or self._text.startswith("}", self._at)):
                words.append(self._word(op))
            entries[key.value if isinstance(key, Text) else str(key)] = _attribute(words[1:])
        return entries

    def _region(self, op: Op) -> None:
        block = None
        while not self._take("}"):
            if (label := self._match(_LABEL)) or block is None:
                op.blocks.append(block := Block())
                if label and not self._take(":"):
                    parameters = self._word(op)
                    if not (isinstance(parameters, list) and self._take(":")):
                        self._fail("expected a block's arguments and a colon")
                    block.parameters = parameters
            else:
                block.ops.append(self._op())


def _attribute(words: list[Any]) -> Any:
    if len(words) == 3 and words[1] == ":":
        return Typed(words[0], words[2])
    return words[0] if len(words) == 1 else words or True
