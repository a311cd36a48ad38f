"""Which refusals of a cuDNN engine skip a test."""

import traceback


def was_declined(error):
    """cuDNN may decline to offer candidates. But it must be asked, and what it offers must build and run."""
    functions = {frame.f_code.co_name for frame, _ in traceback.walk_tb((error.__cause__ or error).__traceback__)}
    return "candidates" in functions and "build" not in functions and "could not be asked" not in str(error)
