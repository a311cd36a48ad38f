"""A lock that a forked child does not inherit."""

import os
import threading


class ForkSafeLock:
    """Re-entrant, for a module's global. The thread that holds it during a fork does not exist in the child."""

    def __init__(self) -> None:
        self._renew()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()
