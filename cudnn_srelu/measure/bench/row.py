"""One row of results, and the entering of its contenders so that a failure costs only its own cell."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch

from cudnn_srelu.engines import Knobs
from cudnn_srelu.measure.bench.limits import Limits
from cudnn_srelu.measure.progress import describe_failure
from cudnn_srelu.measure.timing import Recording, time_in_turn
from cudnn_srelu.measure.workers import device_is_sound

# What a case compiles, each under a key that is equal for equal compilations.
Compilations = dict[Hashable, Callable[[], Any]]

WHOLE_ROW = "row"  # what a failure outside any contender is filed under


class Skipped(Exception):
    """A peer does not apply here. The message says why."""


@dataclass
class Row:
    """Holds results by contender. "ours" is our call, and "baseline" our call on the workload it is compared with."""

    engine: str | None = None
    knobs: Knobs | None = None
    microseconds: dict[str, float] = field(default_factory=dict)
    speedup: dict[str, float] = field(default_factory=dict)  # a contender's time over ours
    error: dict[str, float] = field(default_factory=dict)
    limit: dict[str, Any] | None = None
    skipped: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    details: dict[str, dict[str, Any]] = field(default_factory=dict)  # what only some suites measure, by its name
    marker: Path | None = None  # names whoever is running, for the parent to blame if this process is lost

    def attempt(self, contender: str, task: Callable[..., Any], *arguments: Any) -> None:
        """Runs a contender's task, unless it has failed before. Raises `ChildProcessError` if it ruins the process."""
        if contender in self.failed:
            return
        self._mark(contender)
        try:
            task(*arguments)
        except ChildProcessError:
            raise
        except Skipped as reason:
            self.skipped[contender] = str(reason)
        except Exception as error:
            if not device_is_sound():
                raise ChildProcessError(describe_failure(error)) from None
            self.failed[contender] = describe_failure(error)
        self._mark(WHOLE_ROW)

    def time(self, recordings: dict[str, Recording], seconds: float) -> None:
        self.set_times(time_in_turn(recordings, seconds))

    def set_times(self, microseconds: dict[str, float]) -> None:
        self.microseconds = microseconds
        if ours := microseconds.get("ours"):
            self.speedup = {name: theirs / ours for name, theirs in microseconds.items() if name != "ours"}

    def note(self, detail: str, contender: str, value: Any) -> None:
        self.details.setdefault(detail, {})[contender] = value

    def _mark(self, contender: str) -> None:
        if self.marker:
            self.marker.write_text(contender)


class Case(Protocol):
    """A dataclass that says what a row measures. Its fields go into the report, and `str` gives the row's name."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def compilations(self) -> Compilations: ...

    def measure(self, row: Row, device: torch.device, limits: Limits, seconds: float) -> None: ...
