import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from planning_support import fake_engines

from cudnn_srelu.planning.config.schema import config_from, read_config
from cudnn_srelu.planning.config.tuning_file import add_rule, config_to_extend

USERS_FILE = """\
# Réglages de production… à revoir
version: 1
rules:
    # Decode
    - match: &small {m: 16}   # measured in May
      engine: hopper

    - {match: *small, engine: cudnn}
exact: true  # always
"""


@pytest.fixture(autouse=True)
def engines(monkeypatch):
    yield from fake_engines(monkeypatch)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "pins.yaml"


def tuned(m=16, tile=128):
    return {"match": {"m": m}, "engine": "triton", "knobs": {"tile": tile}, "tuned_on": {"gpu": "H100, SXM: #1"}}


def summary(path):
    return [(rule.engine, rule.knobs.get("tile")) for rule in read_config(path).rules]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_the_users_text_is_kept_and_only_tuned_rules_are_replaced(path, encoding, newline):
    path.write_bytes(USERS_FILE.replace("\n", newline).encode(encoding))
    for rule in (tuned(16, 64), tuned(32, 128), tuned(16, 256)):
        add_rule(path, rule)
    assert summary(path) == [("triton", 256), ("triton", 128), ("hopper", None), ("cudnn", None)]
    lines = path.read_bytes().decode(encoding).split(newline)
    assert lines[:3] + lines[11:] == USERS_FILE.split("\n")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "# only a comment",
        "version: 1",
        "version: 1\n...\n",
        "rules:\nversion: 1\n",
        "version: 1\nrules:   # none yet\n",
        "version: 1\nrules: ~\n",
        "version: 1\nrules: []  # none yet\n",
        "version: 1\nrules: [{engine: hopper}]\n",
        "version: 1\nrules: &all\n- engine: hopper",
        "version: 1\nrules:\n  -\n    engine: hopper\n",
        "# pasted\N{LINE SEPARATOR}version: 1\N{PARAGRAPH SEPARATOR}rules: []\n",
        '{"version": 1, "rules": []}',
        '{\n "version": 1,\n "rules": [\n  {"engine": "hopper"}\n ]\n}\n',
    ],
)
def test_any_layout_takes_a_rule_and_then_a_better_one(path, text):
    path.write_text(text)
    own = [(rule.engine, None) for rule in config_to_extend(path).rules]
    add_rule(path, tuned(tile=64))
    assert summary(path) == [("triton", 64), *own]
    add_rule(path, tuned(tile=256))
    assert [each for each in summary(path) if each != ("triton", 64)] == [("triton", 256), *own]
    assert all(line[line.index("#") :] in path.read_text() for line in text.splitlines() if "#" in line)


def test_an_outdated_rule_stays_if_others_depend_on_it(path):
    path.write_text(
        "version: 1\nrules:\n- {match: &m {m: 16}, engine: cudnn, tuned_on: {}}\n- {match: *m, engine: hopper}"
    )
    add_rule(path, tuned())
    assert summary(path) == [("triton", 128), ("cudnn", None), ("hopper", None)]


@pytest.mark.parametrize("text", ["version: 2\n", "name: some other file\n", "{version: 1}"])
def test_a_file_that_cannot_take_a_rule_is_refused_untouched(path, text):
    path.write_text(text)
    for attempt in (config_to_extend, lambda path: add_rule(path, tuned())):
        with pytest.raises(ValueError, match=r"pins\.yaml"):
            attempt(path)
    assert path.read_text() == text


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_full_disk_or_an_interrupt_loses_nothing(path, monkeypatch, fault):
    def fail(_):
        raise fault

    path.write_text(USERS_FILE)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(fault)):
        add_rule(path, tuned())
    assert path.read_text() == USERS_FILE
    assert {each.name for each in path.parent.iterdir()} - {".pins.yaml.lock"} == {path.name}


def test_links_and_permissions_survive(path):
    path.write_text(USERS_FILE)
    path.chmod(0o640)
    link = path.with_name("link.yaml")
    link.symlink_to(path)
    add_rule(link, tuned())
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert summary(path)[0] == ("triton", 128)


def test_simultaneous_tuners_keep_each_others_rules(path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda m: add_rule(path, tuned(m)), range(16)))
    assert sorted(rule.match["m"].start for rule in config_from(path.read_bytes(), "").rules) == list(range(16))
