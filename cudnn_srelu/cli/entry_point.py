"""Starts `cudnn-srelu`. This is installed as the module `cudnn_srelu_command`, so that it runs before torch loads.

Importing torch takes seconds, and a KeyboardInterrupt inside an extension's import can come out as another error or an
abort. So until the imports are done, Ctrl-C ends the process at once.
"""

import os
import signal


def main() -> int:
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:  # and not ignored, as it is under `nohup ... &`
        signal.signal(signal.SIGINT, _leave)
    from cudnn_srelu import cli

    # From here on there is work to clean up after.
    signal.signal(signal.SIGINT, handler)
    return cli.main()


def _leave(*_: object) -> None:
    os.write(2, b"interrupted\n")
    os._exit(128 + signal.SIGINT)
