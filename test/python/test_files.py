"""A model's folder is replaced whole or not at all."""

import errno
from pathlib import Path

import pytest

from cudnn_srelu.files import replacing_model

OLD = dict.fromkeys(["config.json", "model-00001-of-00002.safetensors", "hf_quant_config.json", "notes.txt"], "old")
NEW = dict.fromkeys(["config.json", "model.safetensors"], "new")


def fill(folder, files):
    for name, text in files.items():
        (folder / name).write_text(text)


def contents(folder):
    return {each.name: each.is_file() and each.read_text() for each in folder.iterdir()}


def test_the_old_model_goes_and_other_files_stay(tmp_path):
    fill(tmp_path, OLD)
    with replacing_model(tmp_path) as draft:
        fill(draft, NEW)
    assert contents(tmp_path) == NEW | {"notes.txt": "old"}


def test_a_full_disk_leaves_no_new_folder(tmp_path):
    with pytest.raises(OSError, match=r"nothing was changed.*a/b"), replacing_model(tmp_path / "a" / "b") as draft:
        fill(draft, NEW)
        raise OSError(errno.ENOSPC, "No space left on device")
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("fatal", range(1, 6))
def test_an_interrupt_after_any_move_puts_all_back(fatal, tmp_path, monkeypatch):
    fill(tmp_path, OLD)
    rename, seen = Path.rename, []

    def interrupted(source, target):
        rename(source, target)
        seen.append({name: text for name, text in contents(tmp_path).items() if text})
        if len(seen) == fatal:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt), replacing_model(tmp_path) as draft:
        fill(draft, NEW)
    assert contents(tmp_path) == OLD
    assert all("config.json" not in state or state in (OLD, NEW | {"notes.txt": "old"}) for state in seen)
