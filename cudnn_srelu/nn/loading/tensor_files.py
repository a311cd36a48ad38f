"""Safetensors files, one or many, read a tensor at a time."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

_INDEX = ".safetensors.index.json"


class TensorFiles:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = _entry_file(Path(path).expanduser())
        self._open: tuple[Path, Any] | None = None
        if self.path.suffix == ".json":
            self.files = _read_index(self.path)
        else:
            self.files = dict.fromkeys(self._handle(self.path).keys(), self.path)

    def read(self, name: str) -> torch.Tensor:
        """A view of the mapped file, which the caller copies."""
        if name not in self.files:
            raise ValueError(f"{name} is missing from {self.path}")
        file = self.files[name]
        if not file.is_file():
            raise FileNotFoundError(f"{name} is in {file}, which is missing")
        handle = self._handle(file)
        try:
            return handle.get_tensor(name)
        except SafetensorError as error:
            raise ValueError(f"{name} cannot be read from {file}: {error}") from error

    def _handle(self, file: Path) -> Any:
        """Only the latest file stays mapped."""
        if self._open is None or self._open[0] != file:
            try:
                self._open = file, safe_open(file, framework="pt")
            except SafetensorError as error:
                cut = _first_truncated(file)
                reason = f"it is truncated, from {cut} on" if cut else f"it is not a safetensors file ({error})"
                raise ValueError(f"{file} cannot be read: {reason}") from error
        return self._open[1]


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{file} holds a {type(content).__name__}; it must hold a JSON object")
    return content


def _entry_file(path: Path) -> Path:
    if path.is_file():
        return path
    if not path.is_dir():
        raise FileNotFoundError(f"the checkpoint {path} does not exist")
    found = sorted(path.glob(f"*{_INDEX}")) or sorted(path.glob("*.safetensors"))
    if not found:
        raise FileNotFoundError(f"{path} has no *.safetensors file")
    if len(found) > 1:
        raise ValueError(f"{path} has {found[0].name} and {found[1].name}; give the path of one file or of an index")
    return found[0]


def _read_index(index: Path) -> dict[str, Path]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict):
        raise ValueError(f"{index} has no weight_map; it must be an index such as model{_INDEX}")
    for name, file in files.items():
        if not isinstance(file, str) or Path(file).is_absolute() or ".." in Path(file).parts:
            raise ValueError(f"{index} puts {name} in {file!r}; shards must be in the index's folder")
    return {name: index.parent / file for name, file in files.items()}


def _first_truncated(file: Path) -> str | None:
    """The first tensor that ends past the end of the file, which safetensors does not name."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        header_size = int.from_bytes(stream.read(8), "little")
        if header_size > size:
            return "its header" if stream.read(1) == b"{" else None
        try:
            header = json.loads(stream.read(header_size))
            ends = {name: entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"}
            return min((name for name in ends if 8 + header_size + ends[name] > size), key=ends.__getitem__)
        except (ValueError, LookupError, TypeError, AttributeError):
            return None
