"""How a long measurement tells its caller how it is going, and what went wrong. Nothing here prints."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

Item = TypeVar("Item")

_LONGEST_MESSAGE = 1000


class Progress(Protocol):
    def over(self, items: Sequence[Item], describe: Callable[[Item], str]) -> Iterator[Item]:
        """Yields the items. Each is being worked on until the next is asked for."""

    def log(self, result: str) -> None:
        """Reports a result that the final report will repeat."""

    def warn(self, message: str) -> None:
        """Reports something that the final report will not mention."""


def one_line(message: object) -> str:
    if isinstance(message, OSError) and message.filename:
        message = f"{message.filename}: {message.strerror}"
    line = " ".join(str(message).split()) or type(message).__name__
    return line if len(line) <= _LONGEST_MESSAGE else f"{line[:_LONGEST_MESSAGE]}..."


def describe_failure(error: BaseException) -> str:
    return one_line(f"{type(error).__name__}: {error}")
