"""Choosing among an engine's configurations, which are named tuples of its knobs."""

from collections.abc import Sequence
from typing import Any

from cudnn_srelu.engines.protocol import Knobs
from cudnn_srelu.errors import Unsupported


def agreeing(configs: Sequence[Any], pinned: Knobs | None) -> list[Knobs]:
    settings: list[Knobs] = [config._asdict() for config in configs]
    for name, value in (pinned or {}).items():
        kept = [each for each in settings if each.get(name) == value]
        if not kept:
            possible = ", ".join(map(str, sorted({each[name] for each in settings if name in each}))) or "nothing"
            raise Unsupported(f"{name} is pinned to {value}; for this problem and the other knobs it can be {possible}")
        settings = kept
    return settings
