"""Finding the stream that a call's work goes to."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from cudnn_srelu import compat
from cudnn_srelu.dispatch.arguments import stream_handle


def current_handle(index: int | None, device: torch.device, stream: Any) -> int | None:
    """Returns the handle of `stream` if it and the device are the current ones; otherwise None."""
    wanted = None if stream is None else stream_handle(stream, device)
    if index is None:
        return 0
    if compat.current_device() != index:
        return None
    current = compat.current_stream(index)
    return current if wanted is None or wanted == current else None


@contextlib.contextmanager
def switched_to(device: torch.device, stream: Any) -> Iterator[None]:
    if stream is not None and not isinstance(stream, torch.cuda.Stream):
        handle = stream_handle(stream, device)
        stream = torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        yield
