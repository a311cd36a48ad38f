"""Reads YAML as a tree of text that remembers its lines. Nothing is constructed from it, and its size is bounded.

PyYAML scans and parses. Its composer is not used: it has no limits, accepts an alias inside its own anchor, and refuses
an anchor that is defined again, which YAML allows and configs that were pasted together have.
"""

import difflib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import yaml

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_VALUES = 250_000  # once aliases are expanded

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_PLAIN_TAGS = {None, "!", *(f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "map", "seq"))}
_LONGEST_QUOTE = 64
_NULLS = ("", "~", "null", "Null", "NULL")
# By the first character of a line that does not parse.
_HINTS = {"\t": "; indent with spaces, not tabs", "`": "; remove Markdown's ``` lines"}


class ConfigError(ValueError):
    """An engine config cannot be used. The message says where and why."""


def unknown(noun: str, word: str, valid: Collection[str]) -> str:
    return f"unknown {noun} {word[:_LONGEST_QUOTE]!r}; {suggest(word, valid)}"


def suggest(word: str, valid: Collection[str]) -> str:
    """Names the nearest valid word, as the end of a message about a word that is not valid."""
    if not valid:
        return "there are none"
    by_lower_case = {each.lower(): each for each in valid}
    nearest = difflib.get_close_matches(word.lower()[:_LONGEST_QUOTE], by_lower_case, n=1, cutoff=0)[0]
    return f"did you mean {by_lower_case[nearest]!r}? (valid: {', '.join(valid)})"


class Position(NamedTuple):
    """A place in the file, counted from 0."""

    line: int
    column: int


@dataclass(frozen=True)
class YamlNode:
    value: "str | list[YamlNode] | tuple[tuple[YamlNode, YamlNode], ...] | None"  # scalar, sequence, mapping or null
    source: str
    start: Position
    end: Position
    size: int = 1  # the values in it, itself included, once aliases are expanded
    depth: int = 0  # the levels of nesting below it

    @property
    def place(self) -> str:
        return f"{self.source}:{self.start.line + 1}"

    def fail(self, message: str) -> NoReturn:
        raise ConfigError(f"{self.place}: {message}")

    def refuse(self, name: str, needed: str) -> NoReturn:
        if isinstance(self.value, str):
            found = repr(self.value[:_LONGEST_QUOTE])
        elif self.value is None:
            found = "empty"
        else:
            found = "a list" if isinstance(self.value, list) else "a mapping"
        self.fail(f"{name} is {found}; it must be {needed}")

    def text(self, name: str, needed: str) -> str:
        if not isinstance(self.value, str):
            self.refuse(name, needed)
        return self.value.strip()

    def items(self, name: str) -> "list[YamlNode]":
        if not isinstance(self.value, list | None):
            self.refuse(name, "a list")
        return self.value or []

    def entries(self, name: str, keys: Collection[str], noun: str = "key") -> "dict[str, YamlNode]":
        """Returns a mapping's values under the given spelling of their keys, with `<<` merged."""
        if not isinstance(self.value, tuple | None):
            self.refuse(name, "a mapping")
        spellings = {key.lower(): key for key in (*keys, "<<")}
        found: dict[str, YamlNode] = {}
        lines: dict[str, int] = {}
        for key_node, value in self.value or ():
            written = key_node.text(f"a {noun}", "a word")
            key = spellings.get(written.lower())
            if key is None:
                key_node.fail(f"in {name}, {unknown(noun, written, keys)}")
            if key in found:
                key_node.fail(f"duplicate {noun} {key!r} in {name}, first given on line {lines[key]}")
            found[key], lines[key] = value, key_node.start.line + 1
        if merged := found.pop("<<", None):
            bases = merged.value if isinstance(merged.value, list) else [merged]
            for base in bases:
                found = base.entries(name, keys, noun) | found  # the mapping's own keys win, then earlier bases'
        return found


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the engine config: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path}: an engine config may have at most 1 MiB")
    return data


def decode(data: bytes, source: str) -> tuple[str, str]:
    """Returns the text, with any byte order mark, and its encoding. PyYAML takes UTF-8, or UTF-16 after a mark."""
    try:
        encoding = str(yaml.reader.Reader(data).encoding)
    except yaml.reader.ReaderError as error:
        if error.encoding == "unicode":  # the position counts characters
            line = data.replace(b"\0", b"").decode(errors="ignore").count("\n", 0, error.position)
            problem = "it holds a control character; remove that, or save the file as UTF-8 if it is not"
        else:
            line = data[: error.position].decode(error.encoding).count("\n")
            problem = f"the byte {error.character:#x} is not {error.encoding.upper()}; save the file as UTF-8"
        raise ConfigError(f"{source}:{line + 1}: not valid YAML: {problem}") from None
    return data.decode(encoding), encoding


def parse(data: bytes, source: str) -> YamlNode:
    text = decode(data, source)[0].removeprefix("\ufeff").replace("\N{NO-BREAK SPACE}", " ")
    try:
        return _TreeBuilder(yaml.parse(text, _LOADER), source).document()
    except yaml.MarkedYAMLError as error:
        lines = text.splitlines()
        line = error.problem_mark.line if error.problem_mark else 0
        line = min(line, len(lines) - 1)  # an unexpected end is marked past the last line
        hint = _HINTS.get(lines[line].lstrip(" ")[:1], "")
        raise ConfigError(f"{source}:{line + 1}: not valid YAML: {error.problem}{hint}") from None


class _TreeBuilder:
    """Builds the tree from the parser's events, so that a limit stops the reading where it is passed."""

    def __init__(self, events: Iterator[Any], source: str) -> None:
        self._events = events
        self._source = source
        self._anchors: dict[str, YamlNode] = {}
        self._values = 0

    def document(self) -> YamlNode:
        nodes = (self._node(event, 0) for event in self._events if isinstance(event, yaml.NodeEvent))
        documents = (node for node in nodes if node.value is not None)
        first = next(documents, YamlNode(None, self._source, Position(0, 0), Position(0, 0)))
        if second := next(documents, None):
            second.fail("a second YAML document; an engine config is one")
        return first

    def _node(self, event: Any, depth: int) -> YamlNode:
        here = YamlNode(None, self._source, _position(event.start_mark), _position(event.end_mark))
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), here, depth)
        self._count(here, 1, depth)
        if event.tag not in _PLAIN_TAGS:
            here.fail(f"the tag {event.tag} is not allowed")
        if isinstance(event, yaml.ScalarEvent):
            is_null = not event.style and event.value in _NULLS
            node = here if is_null else YamlNode(event.value, self._source, here.start, here.end)
        else:
            node = self._collection(event, here, depth)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _alias(self, anchor: str, here: YamlNode, depth: int) -> YamlNode:
        if anchor not in self._anchors:
            here.fail(f"the alias *{anchor} follows no complete anchor; {suggest(anchor, self._anchors)}")
        node = self._anchors[anchor]
        self._count(here, node.size, depth + node.depth)
        return node

    def _collection(self, opening: Any, here: YamlNode, depth: int) -> YamlNode:
        children = []
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            children.append(self._node(event, depth + 1))
        is_list = isinstance(opening, yaml.SequenceStartEvent)
        return YamlNode(
            children if is_list else tuple(zip(children[::2], children[1::2], strict=True)),
            self._source,
            here.start,
            # A block ends only where the next thing begins, which is past any comments.
            _position(event.end_mark) if opening.flow_style else children[-1].end,
            size=1 + sum(child.size for child in children),
            depth=1 + max((child.depth for child in children), default=0),
        )

    def _count(self, here: YamlNode, values: int, depth: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            here.fail(f"more than {MAX_VALUES:,} values once aliases are expanded")
        if depth > MAX_DEPTH:
            here.fail(f"nested more than {MAX_DEPTH} levels deep")


def _position(mark: Any) -> Position:
    return Position(mark.line, mark.column)
