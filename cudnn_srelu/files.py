"""Users' paths, and writing a file so that a reader, an interrupt or a full disk never meets half of it."""

import os
import shutil
import uuid
from pathlib import Path


def user_path(written: str | os.PathLike[str]) -> Path:
    """With `~` expanded, which a shell does not do after `--option=`. As in a shell, an unknown `~name` stays."""
    return Path(os.path.expanduser(written))


def replace_file(path: Path, data: bytes) -> None:
    target = path.resolve()  # a link stays a link
    draft = target.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror}; nothing was changed", str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def check_replaceable(path: Path) -> None:
    """Fail before the work that would be saved, not after it."""
    target = path.resolve()
    if not target.parent.is_dir():
        raise ValueError(f"{path}: its folder does not exist")
    if target.exists() and not target.is_file():
        raise ValueError(f"{path}: it is not a regular file")
    if not os.access(target.parent, os.W_OK) or (target.exists() and not os.access(target, os.W_OK)):
        raise ValueError(f"{path}: it cannot be written")
