"""A model's JSON files, which are read within stated limits."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

CONFIG = "config.json"

MAX_DEPTH = 64
# transformers builds every layer that a config counts, before it looks at a single tensor.
_MAX_COUNTS = {re.compile(r"(num|n)_\w*layers?"): 4096, re.compile(r"(\w*_)?(num|n)_\w*experts"): 65_536}

Json = dict[str, Any]


def read_json(file: Path) -> Json:
    too_deep = f"{file} is nested more than {MAX_DEPTH} levels deep"
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from error
    except RecursionError:
        raise ValueError(too_deep) from None
    if not isinstance(content, dict):
        raise ValueError(f"{file} holds a {type(content).__name__}; it must hold a JSON object")
    if any(depth > MAX_DEPTH for depth, _ in _containers(content)):
        raise ValueError(too_deep)
    return content


def read_config(file: Path) -> Json:
    config = read_json(file)
    check_counts(config, file)
    return config


def check_counts(config: Json, file: Path | str) -> None:
    for _, container in _containers(config):
        for key, value in mapping(container).items():
            for pattern, most in _MAX_COUNTS.items():
                if isinstance(value, int) and value > most and pattern.fullmatch(str(key)):
                    raise ValueError(f"{file} has {key} {value}; it must be at most {most}")


def write_json(file: Path, content: Json) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def mapping(value: object) -> Json:
    """Returns `value` if it is a JSON object, and otherwise an empty one."""
    return value if isinstance(value, dict) else {}


def _containers(content: Json) -> Iterator[tuple[int, Any]]:
    pending: list[tuple[int, Any]] = [(1, content)]
    while pending:
        depth, container = pending.pop()
        yield depth, container
        values = container.values() if isinstance(container, dict) else container
        pending += [(depth + 1, each) for each in values if isinstance(each, dict | list)]
