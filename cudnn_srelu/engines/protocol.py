"""What an engine is. Each engine is a module with these attributes."""

from collections.abc import Mapping
from typing import Protocol

import torch

from cudnn_srelu.device import Device
from cudnn_srelu.problem import Problem, Tensors

KnobValue = int | bool | str
Knobs = Mapping[str, KnobValue]


class Unsupported(ValueError):
    """An engine cannot run this problem on this device, or with these knobs. The message says why."""


class Plan(Protocol):
    """Ready to launch. It keeps no per-call state, so threads and streams share it."""

    @property
    def workspace_size(self) -> int: ...

    def launch(self, tensors: Tensors, alpha: float, workspace: torch.Tensor | None, stream: int) -> None:
        """Enqueue the work without synchronizing.

        The caller has made the tensors' device current, and `stream` (a raw handle; 0 on the CPU) torch's current
        stream. `workspace` is uint8 of any content, aligned to 256 bytes; None if the size is 0.
        """


class Engine(Protocol):
    # Each knob's name, and either its values or the type of its values.
    KNOBS: Mapping[str, tuple[KnobValue, ...] | type]

    def candidates(self, problem: Problem, device: Device, pinned: Knobs | None = None) -> list[Knobs]:
        """Complete knob settings, best first and never none, that agree with `pinned`. Raises `Unsupported`.

        With `pinned` None the engine is being ranked, and declines what it would run only on request. A mapping,
        even an empty one, means that the user asked for this engine. The device need not be present.
        """

    def build(self, problem: Problem, device: Device, knobs: Knobs) -> Plan:
        """Compile one candidate and load it onto the device, which is current. Raises `Unsupported`."""
