"""Replacing the model in a folder: whole or not at all, never a source, and another's only on request."""

import contextlib
import errno
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from cudnn_srelu.checkpoints import modelopt
from cudnn_srelu.checkpoints.declaration import OWN_METHOD, declared_in
from cudnn_srelu.checkpoints.json_files import CONFIG, mapping, read_json
from cudnn_srelu.checkpoints.model_files import WEIGHTS, is_one_of

METADATA = {"format": "pt", "producer": modelopt.PRODUCER}  # of each safetensors file that we write

Identity = tuple[int, int, int, int]

# What would be read together with a new model, or in place of it.
_MODEL_FILE = re.compile(rf"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|{re.escape(modelopt.SIDECAR)}")
_DRAFT = re.compile(r"\.[0-9a-f]{32}\.draft")
_LOCK = ".cudnn-srelu.lock"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def identity(file: Path) -> Identity:
    """Tells a file by something that no link, rename or spelling of a path changes."""
    stat = file.stat()
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns  # A deleted file's inode is soon used again.


def identities(folder: Path) -> frozenset[Identity]:
    files = (each for each in folder.iterdir() if each.is_file() and is_one_of(each.name, (CONFIG, *WEIGHTS)))
    return frozenset(map(identity, files))


def is_ours(folder: Path) -> bool:
    """Whether this package wrote the model in `folder`."""
    with contextlib.suppress(OSError, ValueError, SafetensorError):  # What cannot be read is not ours.
        declared = declared_in(read_json(folder / CONFIG))
        producer = mapping(declared.get("producer")).get("name")
        if declared.get("quant_method") == OWN_METHOD or producer == modelopt.PRODUCER:
            return True
        with safe_open(min(folder.glob("model*.safetensors")), framework="pt") as shard:
            return shard.metadata() == METADATA
    return False


def check_destination(folder: Path, sources: Collection[Identity], overwrite: bool) -> None:
    if not identities(folder).isdisjoint(sources):
        raise ValueError(f"{folder} is the model's own folder, or holds its files; the result needs another")
    if not overwrite and (found := _model_in(folder)) and not is_ours(folder):
        raise ValueError(
            f"{folder} holds {found}, which cudnn-srelu did not write; choose another folder, or replace it with "
            "overwrite=True or --overwrite"
        )


def _model_in(folder: Path) -> str | None:
    """Returns the name of a file that a new model would destroy or orphan. A model's config alone is no loss."""
    names = sorted(each.name for each in folder.iterdir())
    if found := next(filter(_MODEL_FILE.fullmatch, names), None):
        return found
    if CONFIG not in names:
        return None
    has_weights = any(is_one_of(name, WEIGHTS) and not name.startswith(("adapter_", "training_")) for name in names)
    return CONFIG if has_weights or b'"model_type"' not in (folder / CONFIG).read_bytes() else None


@contextlib.contextmanager
def replacing_model(folder: Path, outdated: Iterable[str] = ()) -> Iterator[Path]:
    """Yields an empty draft folder. If the block ends well, its files replace the model in `folder`.

    Other files there stay, unless they match a pattern in `outdated`. The draft lies inside `folder`, which may be a
    mount point or the working directory and so cannot be renamed. No other writer runs while the block does.
    """
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder}: it is not a folder")
    scratch = folder / f".{uuid.uuid4().hex}.draft"
    try:
        with _created(folder), _locked(folder):
            for each in [each for each in folder.iterdir() if _DRAFT.fullmatch(each.name) and each.is_dir()]:
                _clear_away(each)  # Its writer is dead, or we would not have the lock.
            try:
                (scratch / "new").mkdir(parents=True)
                (scratch / "old").mkdir()
                yield scratch / "new"
                _swap(scratch, tuple(outdated))
            finally:
                _clear_away(scratch)
    except SafetensorError as error:
        if (code := re.search(r"os error (\d+)", str(error))) is None:
            raise
        raise _unchanged(int(code[1]), folder) from error
    except OSError as error:
        if error.errno is None or (error.errno not in _NO_ROOM and scratch.name not in str(error.filename)):
            raise  # It is about what the block reads.
        raise _unchanged(error.errno, folder) from error


def _unchanged(code: int, folder: Path) -> OSError:
    return OSError(code, f"{os.strerror(code)}; nothing was changed", str(folder))


@contextlib.contextmanager
def _created(folder: Path) -> Iterator[None]:
    created = [each for each in (folder, *folder.parents) if not each.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for each in created:
            with contextlib.suppress(OSError):
                each.rmdir()  # Only an empty one goes.


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    try:
        held = FileLock(folder / _LOCK).acquire(blocking=False)
    except Timeout:
        raise OSError(errno.EBUSY, "another model is being written there; nothing was changed", str(folder)) from None
    with held:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                (folder / _LOCK).unlink()


def _swap(scratch: Path, outdated: Collection[str]) -> None:
    """The config leaves first and arrives last, so that not even a killed process leaves a mixture that loads."""
    folder, new, old, complete = scratch.parent, scratch / "new", scratch / "old", scratch / "complete"
    mode = new.stat().st_mode & 0o666  # The umask's. safetensors lets only the owner read a file.
    for file in filter(Path.is_file, new.rglob("*")):
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
        if file.stat().st_mode & 0o666 != mode:
            file.chmod(mode)
    arriving = _config_last(new)

    def is_replaced(name: str) -> bool:
        """An adapter comes without a config, and leaves the model beside it alone."""
        return name in arriving or (
            CONFIG in arriving and bool(_MODEL_FILE.fullmatch(name) or is_one_of(name, outdated))
        )

    moves = [(folder / name, old / name) for name in reversed(_config_last(folder)) if is_replaced(name)]
    moves += [(new, complete), *((complete / name, folder / name) for name in arriving)]
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                target.rename(source)
        raise


def _clear_away(scratch: Path) -> None:
    """Deletes a draft. If its swap was cut short, the folder first gets one whole model, the old or the new."""
    folder = scratch.parent
    rest = scratch / ("old" if (scratch / "new").exists() else "complete")
    if rest.exists() and not (folder / CONFIG).exists():
        for name in _config_last(rest):
            (rest / name).replace(folder / name)
    if scratch.exists():
        shutil.rmtree(scratch)


def _config_last(folder: Path) -> list[str]:
    return sorted((each.name for each in folder.iterdir()), key=lambda name: name == CONFIG)
