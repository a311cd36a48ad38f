"""The `cudnn-srelu` command."""

import signal
import sys
from collections.abc import Sequence

import torch
import typer

from cudnn_srelu.cli.commands import app
from cudnn_srelu.cli.output import plain_warnings
from cudnn_srelu.measure.progress import one_line

_INTERRUPTED = 128 + signal.SIGINT


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 for a failure, 2 for a command line that cannot be read, 130 for an interrupt."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        with plain_warnings():
            outcome = app(args=list(arguments) or ["--help"], prog_name="cudnn-srelu", standalone_mode=False)
    except (KeyboardInterrupt, typer.Abort):
        outcome = _INTERRUPTED  # as Typer returns for an interrupt inside a command
    except Exception as error:
        # The host's allocator has no error type of its own.
        out_of_memory = isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)
        if out_of_memory or isinstance(error, ValueError | OSError):
            print(f"error: {one_line(error)}", file=sys.stderr)
            return 1
        # Typer has moved its usage errors between packages; this method is what they have in common.
        if not hasattr(error, "format_message"):
            raise
        print(f"error: {one_line(error.format_message())}", file=sys.stderr)
        return 2
    if outcome == _INTERRUPTED:
        print("interrupted", file=sys.stderr)
    # `run` hands back the user's program, whose warnings and tracebacks are its own.
    return (outcome() if callable(outcome) else outcome) or 0
