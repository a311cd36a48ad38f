"""How the package says no."""

from collections.abc import Iterable, Sequence
from typing import NoReturn


class Unsupported(ValueError):
    """An engine cannot run this problem on this device, or with these knobs. The message says why."""


class RefusedAtLaunch(Unsupported):
    """A library built a plan and then would not run it. The GPU is unharmed, so another plan may take the call."""


def refuse(name: str, got: object, needed: str) -> NoReturn:
    raise ValueError(f"{name} is {got}; it must be {needed}")


def either(choices: Iterable[object]) -> str:
    *others, last = dict.fromkeys(map(str, choices))
    return f"{', '.join(others)} or {last}" if others else last


def check_choice(name: str, got: object, allowed: Sequence[object], why: str = "") -> None:
    if got not in allowed:
        refuse(name, repr(got), either(map(repr, allowed)) + why)
