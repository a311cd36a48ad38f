"""Ctrl-C while the command line starts.

Python imports the package, and so torch, before `cli.main` gets a chance to catch anything. That takes seconds, and
a KeyboardInterrupt inside an extension's import can come out as another error or an abort. So the package's first act,
if the command line is this process's program, is to answer the signal itself until `main` takes over.
"""

import os
import signal
import sys
from pathlib import PurePath

MESSAGE = "interrupted"
STATUS = 128 + signal.SIGINT


def guard_start_up() -> None:
    """Changes nothing in any other program, or where the signal is ignored, as it is under `nohup ... &`."""
    if _is_the_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _leave)


def end_start_up() -> None:
    """From here on there is work to clean up after, so Ctrl-C raises KeyboardInterrupt again."""
    if signal.getsignal(signal.SIGINT) is _leave:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _is_the_command() -> bool:
    # The word before the program's arguments. `sys.argv[0]` would not do: it is "-m" until the module is found.
    position = len(sys.orig_argv) - len(sys.argv)
    program = sys.orig_argv[position] if sys.argv and position > 0 else ""
    return program.removeprefix("-m") == "cudnn_srelu.cli" or PurePath(program).name in (
        "cudnn-srelu",
        "cudnn-srelu.exe",
    )


def _leave(*_: object) -> None:
    os.write(2, f"{MESSAGE}\n".encode())
    os._exit(STATUS)
