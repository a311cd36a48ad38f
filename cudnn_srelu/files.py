"""Users' paths, and writing a file or a model so that a reader, an interrupt or a full disk never meets half of it."""

import contextlib
import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

_CONFIG = "config.json"
# What would be read together with a new model, or in place of it.
_MODEL_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|hf_quant_config\.json")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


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


@contextlib.contextmanager
def replacing_model(folder: Path) -> Iterator[Path]:
    """Yields an empty draft folder. If the block ends well, its files replace the model in `folder`; others there stay.

    The draft lies inside `folder`, which may be a mount point or the working directory and so cannot be renamed.
    """
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder}: it is not a folder")
    created = [each for each in (folder, *folder.parents) if not each.exists()]
    scratch = folder / f".{uuid.uuid4().hex}.draft"
    new, old = scratch / "new", scratch / "old"
    try:
        new.mkdir(parents=True)
        old.mkdir()
        yield new
        _swap(folder, new, old)
        shutil.rmtree(old)
    except OSError as error:
        if error.errno not in _NO_ROOM and scratch.name not in str(error.filename):
            raise  # about what the block reads
        raise OSError(error.errno, f"{error.strerror}; nothing was changed", str(folder)) from error
    finally:
        shutil.rmtree(new, ignore_errors=True)
        for each in (old, scratch, *created):
            with contextlib.suppress(OSError):
                each.rmdir()  # only if it is empty


def _swap(folder: Path, new: Path, old: Path) -> None:
    """The config leaves first and arrives last, so that not even a killed process leaves a mixture that loads."""
    arriving = sorted((each.name for each in new.iterdir()), key=lambda name: name == _CONFIG)
    for file in filter(Path.is_file, new.rglob("*")):
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
    present = {each.name for each in folder.iterdir()}
    # An adapter comes without a config, and leaves the model beside it alone.
    leaving = {name for name in present if name in arriving or (_CONFIG in arriving and _MODEL_FILE.fullmatch(name))}
    moves = [(folder / name, old / name) for name in sorted(leaving, key=lambda name: name != _CONFIG)]
    moves += [(new / name, folder / name) for name in arriving]
    try:
        for source, target in moves:
            source.rename(target)
    except BaseException:
        for source, target in reversed(moves):
            if not os.path.lexists(source):
                target.rename(source)
        raise
