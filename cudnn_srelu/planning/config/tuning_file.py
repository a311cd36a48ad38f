"""Adds a tuned rule to a config by editing its text, which keeps the user's comments, anchors and encoding."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from cudnn_srelu.files import check_replaceable, replace_file
from cudnn_srelu.planning.config.document import MAX_BYTES, ConfigError, Node, encoding_of, parse, read_bytes
from cudnn_srelu.planning.config.rules import Config
from cudnn_srelu.planning.config.schema import CONFIG_KEYS, VERSION, config_from


def config_to_extend(path: Path) -> Config:
    """What `path` holds now. Raises if a rule could not be added to it."""
    check_replaceable(path)
    data = _contents(path)
    _with_rule(data, {"engine": "reference"}, str(path))
    return config_from(data, str(path))


def add_rule(path: Path, rule: dict[str, Any]) -> None:
    """Put `rule` first, where it wins, and drop any that `tune` wrote earlier for the same match."""
    with _locked(path.resolve().parent):
        replace_file(path, _with_rule(_contents(path), rule, str(path)))


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Against another `tune`, say on another GPU. The file itself cannot hold the lock, since it is replaced."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _contents(path: Path) -> bytes:
    data = read_bytes(path) if path.exists() else b""
    if parse(data, str(path)).value is not None:
        return data
    lines = _Lines(data)  # comments at most
    return lines.encode([*lines.text, f"version: {VERSION}"])


class _Lines:
    def __init__(self, data: bytes) -> None:
        self._encoding = encoding_of(data)
        whole = data.decode(self._encoding)
        self._mark = "\ufeff" if whole.startswith("\ufeff") else ""
        self._newline = found[0] if (found := re.search(r"\r\n?|\n", whole)) else "\n"
        self.text = re.split(r"\r\n?|\n", whole.removeprefix(self._mark))
        if not self.text[-1]:
            self.text.pop()

    def encode(self, lines: list[str]) -> bytes:
        return (self._mark + "".join(line + self._newline for line in lines)).encode(self._encoding)


def _with_rule(data: bytes, rule: dict[str, Any], source: str) -> bytes:
    before = config_from(data, source)
    (new,) = config_from(f"{{version: {VERSION}, rules: [{_flow(rule)}]}}".encode(), "the tuned rule").rules
    outdated = [index for index, old in enumerate(before.rules) if old.tuned and old.match == new.match]
    # An outdated rule that cannot be cut out cleanly, such as one with an anchor, stays behind the new one.
    for dropped in (outdated, []):
        edited = _edit(data, rule, dropped, source)
        if len(edited) > MAX_BYTES:
            raise ConfigError(f"{source}: one more rule would take it past 1 MiB")
        try:
            after = config_from(edited, source)
        except ConfigError:
            continue
        kept = (old for index, old in enumerate(before.rules) if index not in dropped)
        if after.rules == (new, *kept) and after.exact == before.exact:
            return edited
    raise ConfigError(f"{source}: cannot add to its rules as they are laid out; write 'rules:' on a line of its own")


def _edit(data: bytes, rule: dict[str, Any], dropped: list[int], source: str) -> bytes:
    lines, root = _Lines(data), parse(data, source)
    text = list(lines.text)
    rules = root.entries("the config", CONFIG_KEYS).get("rules")
    if rules is None:
        indent, after = " " * root.start[1], root.end[0] + 1
        text[after:after] = [f"{indent}rules:", *_block(rule, f"{indent}  ")]
        return lines.encode(text)

    for old in (rules.items("rules")[index] for index in reversed(dropped)):
        del text[old.start[0] : old.end[0] + 1]
    line, column = rules.start
    if rules.value:
        _prepend(text, lines.text, rules, rule)
    elif text[line].lstrip().lower().startswith("rules") and rules.end[0] == line:  # nothing, `~` or `[]`
        text[line] = text[line][:column].rstrip() + text[line][rules.end[1] :]
        text[line + 1 : line + 1] = _block(rule, " " * (root.start[1] + 2))
    elif rules.value == []:
        _prepend(text, lines.text, rules, rule)
    return lines.encode(text)


def _prepend(text: list[str], original: list[str], rules: Node, rule: dict[str, Any]) -> None:
    line, column = rules.start
    if opening := re.match(r"(&\S+\s+)?\[", original[line][column:]):
        cut = column + opening.end()
        text[line : line + 1] = [
            f"{original[line][:cut]}{_flow(rule)}{',' if rules.value else ''}{original[line][cut:]}"
        ]
        return
    while line + 1 < len(original) and not original[line].lstrip().startswith("-"):
        line += 1
    indent = original[line].partition("-")[0]
    # The comments above the first rule are about that rule.
    while line and original[line - 1].lstrip().startswith("#"):
        line -= 1
    text[line:line] = _block(rule, indent)


def _flow(value: Any) -> str:
    return yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=sys.maxsize).strip()[1:-1]


def _block(rule: dict[str, Any], indent: str) -> list[str]:
    return [f"{indent}{' ' if index else '-'} {key}: {_flow(rule[key])}" for index, key in enumerate(rule)]
