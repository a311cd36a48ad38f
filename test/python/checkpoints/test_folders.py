"""A model's folder is replaced whole or not at all."""

import errno
import shutil
from pathlib import Path

import pytest

from cudnn_srelu.checkpoints.folders import replacing_model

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


@pytest.mark.parametrize("fatal", range(1, 7))
def test_an_interrupt_after_any_move_puts_all_back(fatal, tmp_path, monkeypatch):
    fill(tmp_path, OLD)
    rename, seen = Path.rename, []

    def interrupted(source, target):
        rename(source, target)
        seen.append({name: text for name, text in contents(tmp_path).items() if text and name[0] != "."})
        if len(seen) == fatal:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt), replacing_model(tmp_path) as draft:
        fill(draft, NEW)
    assert contents(tmp_path) == OLD
    assert all("config.json" not in state or state in (OLD, NEW | {"notes.txt": "old"}) for state in seen)


def test_a_second_writer_is_refused_while_the_first_is_between_its_renames(tmp_path, monkeypatch):
    fill(tmp_path, OLD)
    rename, refusals = Path.rename, []

    def paused(source, target):
        rename(source, target)
        with pytest.raises(OSError, match="another model is being written there") as refusal, replacing_model(tmp_path):
            pass
        refusals.append(refusal)

    monkeypatch.setattr(Path, "rename", paused)
    with replacing_model(tmp_path) as draft:
        fill(draft, NEW)
    assert len(refusals) == 6 and contents(tmp_path) == NEW | {"notes.txt": "old"}


@pytest.mark.parametrize("fatal", range(1, 7))
def test_the_next_writer_first_makes_whole_what_a_killed_one_left(fatal, tmp_path, monkeypatch):
    (folder := tmp_path / "model").mkdir()
    fill(folder, OLD)
    rename, moves = Path.rename, []

    def copying(source, target):
        rename(source, target)
        moves.append(target)
        if len(moves) == fatal:
            shutil.copytree(folder, tmp_path / "as if killed")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", copying)
        with replacing_model(folder) as draft:
            fill(draft, NEW)
    with pytest.raises(KeyboardInterrupt), replacing_model(tmp_path / "as if killed"):
        raise KeyboardInterrupt
    assert contents(tmp_path / "as if killed") == (OLD if fatal < 4 else NEW | {"notes.txt": "old"})


def test_a_draft_that_an_interrupt_left_goes_with_the_next_write(tmp_path, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    fill(tmp_path, OLD)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", interrupted)
        with pytest.raises(KeyboardInterrupt), replacing_model(tmp_path) as draft:
            fill(draft, NEW)
    assert len(list(tmp_path.glob(".*.draft"))) == 1
    with replacing_model(tmp_path) as draft:
        fill(draft, NEW)
    assert contents(tmp_path) == NEW | {"notes.txt": "old"}
