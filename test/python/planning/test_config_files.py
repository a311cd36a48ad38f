import codecs
import json
import re

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from planning_support import fake_engines

from cudnn_srelu.planning import active, engine_config
from cudnn_srelu.planning.config import document
from cudnn_srelu.planning.config.document import ConfigError
from cudnn_srelu.planning.config.rules import Rule
from cudnn_srelu.planning.config.schema import config_from

TEXT = """\
# Décodage
version: 1
exact: true
rules:
  - match: {arch: sm90, format: nvfp4, m: [1, 16], n: 21504}
    engine: hopper
    knobs: {tile: 128, method: decode, overlap: true}
  - match: {arch: sm100, n: 21504}
    engine: cudnn
    knobs: {KERNEL_CFG: 4}
    cudnn_version: "9.20"
    fallback: true
"""
RULES = (
    Rule(
        "hopper",
        {"arch": {"sm90"}, "format": {"nvfp4"}, "m": range(1, 17), "n": range(21504, 21505)},
        {"tile": 128, "method": "decode", "overlap": True},
    ),
    Rule("cudnn", {"arch": {"sm100"}, "n": range(21504, 21505)}, {"KERNEL_CFG": 4}, True, "9.20"),
)


@pytest.fixture(autouse=True)
def engines(monkeypatch):
    yield from fake_engines(monkeypatch)


def read(data):
    return config_from(data.encode() if isinstance(data, str) else data, "pins.yaml")


SAME_MEANING = {
    "plain": TEXT,
    "utf-8 with a mark": codecs.BOM_UTF8 + TEXT.encode(),
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "CRLF": TEXT.replace("\n", "\r\n"),
    "CR": TEXT.replace("\n", "\r"),
    "pasted from a web page": TEXT.replace("  ", "\N{NO-BREAK SPACE}" * 2),
    "document markers": f"---\n{TEXT}...\n---\n",
    "upper case": TEXT.upper(),
    **{arch: TEXT.replace("sm90", arch) for arch in ("SM90", "sm_90", "90", "'90'", "sm_90a", "9.0")},
    "quoted numbers": re.sub(r"(?<=[ \[])(\d+)(?=[,\]}\n])", r'"\1"', TEXT),
    "an unquoted version": TEXT.replace('"9.20"', "9.20"),
    "yes for true": TEXT.replace("true", "yes"),
    "a digit separator": TEXT.replace("21504", "21_504"),
    "anchors": TEXT.replace("n: 21504", "n: &wide 21504", 1).replace("n: 21504", "n: *wide"),
    "an anchor defined again": TEXT.replace("n: 21504", "n: &wide 21504"),
    "merge keys": TEXT.replace("{arch: sm90,", "{<<: &base {n: 21504, arch: sm80}, arch: sm90,").replace(
        "sm100, n: 21504", "sm100, <<: [*base]"
    ),
    "block style": yaml.safe_dump(yaml.safe_load(TEXT)),
    "JSON": json.dumps(yaml.safe_load(TEXT)),
}


@pytest.mark.parametrize("loader", [document._LOADER, yaml.SafeLoader], ids=["libyaml", "python"])
@pytest.mark.parametrize("form", SAME_MEANING)
def test_files_as_people_save_them_read_the_same(form, loader, monkeypatch):
    monkeypatch.setattr(document, "_LOADER", loader)
    config = read(SAME_MEANING[form])
    assert (config.rules, config.exact) == (RULES, True)
    assert [type(value) for _, value in sorted(config.rules[0].knobs.items())] == [str, bool, int]


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("exact", "exactt", 3, "unknown key 'exactt'; did you mean 'exact'?"),
        ("format", "fromat", 5, "unknown key 'fromat'; did you mean 'format'?"),
        ("fallback", "fall_back", 12, "did you mean 'fallback'?"),
        ("engine: hopper", "engine: hoper", 6, "unknown engine 'hoper'; did you mean 'hopper'?"),
        ("engine: hopper", "fallback: no", 5, "the rule has no 'engine'"),
        ("engine: hopper", "engine:", 6, "engine is empty; it must be one of cudnn, mma, hopper"),
        ("tile", "tiles", 7, "in the knobs of hopper, unknown knob 'tiles'; did you mean 'tile'?"),
        ("tile: 128", "tile: 100", 7, "tile is '100'; it must be one of 64, 128, 256, 512"),
        ("decode", "decod", 7, "did you mean 'decode'?"),
        ("CFG: 4", "CFG: true", 10, "KERNEL_CFG is 'true'; it must be a whole number"),
        ("nvfp4", "nvpf4", 5, "did you mean 'nvfp4'?"),
        ("sm90", "sn90", 5, "did you mean 'sm90'?"),
        ("sm90", "[]", 5, "arch is an empty list"),
        ("fallback: true", "engine: triton", 12, "duplicate key 'engine' in a rule, first given on line 9"),
        ("m: [1, 16]", "m: 1, M: 2", 5, "duplicate key 'm'"),
        ("[1, 16]", "[16, 1]", 5, "did you mean [1, 16]?"),
        ("[1, 16]", "[1, 8, 16]", 5, "m is a list of 3; it must be a size or [low, high]"),
        ("[1, 16]", "1-16", 5, "m is '1-16'; it must be a size or [low, high]"),
        ("[1, 16]", "-1", 5, "must not be negative"),
        ("[1, 16]", "1.5", 5, "m is '1.5'"),
        ("exact: true", "exact: maybe", 3, "exact is 'maybe'; it must be true or false"),
        ("{KERNEL_CFG: 4}", "[4]", 10, "is a list; it must be a mapping"),
        ('"9.20"', "latest", 11, "it must be a version such as 9.29"),
        ("version: 1", "novelty: 1\nversion: 2", 3, "version is 2, and this release reads version 1; upgrade"),
        ("version: 1", "", 3, "'version' is missing"),
        ("    engine: hopper", "\tengine: hopper", 6, "indent with spaces"),
        ("# Décodage", "```yaml", 1, "remove Markdown's"),
        ("engine: hopper", "engine: a: b", 6, "not valid YAML"),
        ("engine: hopper", "engine: \0", 6, "control character"),
        ("engine: hopper", "engine: !!python/object/apply:os.getpid []", 6, "is not allowed"),
        ("[1, 16]", "&loop [1, *loop]", 5, "follows no complete anchor"),
        ("fallback: true", "\n---\nversion: 1", 14, "a second YAML document"),
    ],
)
def test_an_error_names_the_file_the_line_and_the_nearest_word(old, new, line, message):
    with pytest.raises(ConfigError, match=rf"^pins\.yaml:{line}: .*{re.escape(message)}"):
        read(TEXT.replace(old, new, 1))


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 13), ("utf-16-le", 13), ("utf-32", 1)])
def test_other_encodings_are_refused_with_the_way_out(encoding, line):
    with pytest.raises(ConfigError, match=rf"^pins\.yaml:{line}: .*save the file as UTF-8"):
        read(f"{TEXT.replace('é', 'e')}# Décodage".encode(encoding))


def test_a_missing_file_a_folder_and_an_empty_file(tmp_path):
    (tmp_path / "empty.yaml").touch()
    for name, message in [
        ("absent.yaml", "No such file"),
        ("", "Is a directory"),
        ("empty.yaml", "'version' is missing"),
    ]:
        with pytest.raises(ValueError, match=message):
            engine_config(tmp_path / name)


def test_size_is_limited_to_one_mebibyte(tmp_path):
    path = tmp_path / "pins.yaml"
    path.write_bytes(b"version: 1\n".ljust(1 << 20))
    with engine_config(path):
        path.write_bytes(b"version: 1\n".ljust((1 << 20) + 1))
    with pytest.raises(ConfigError, match="at most 1 MiB"):
        engine_config(path)


def test_depth_is_limited_through_aliases_too():
    chain = "a0: &a0 []\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(30))
    for text in ("rules: " + "[" * 100, "- " * 500_000, chain):
        with pytest.raises(ConfigError, match="nested more than 16 levels"):
            read(text)


def test_alias_expansion_is_limited():
    text = "a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))
    with pytest.raises(ConfigError, match=r"pins\.yaml:7: more than 250,000 values"):
        read(text)


def test_a_damaged_file_is_read_or_refused_with_its_line():
    pieces = st.sampled_from(
        [*"[]{}:,-&*!|>'\"#?%@\t\n\r\0é\u2028 ", "<<: ", "*a", "&a ", "null", "---\n", "\\U99999999"]
    )

    @settings(max_examples=300, derandomize=True, database=None, deadline=None)
    @given(st.integers(0, len(TEXT)), st.integers(0, 400), st.lists(pieces, max_size=4))
    def damage(start, length, inserted):
        try:
            read(TEXT[:start] + "".join(inserted) + TEXT[start + length :])
        except ConfigError as error:
            assert re.fullmatch(r"pins\.yaml:[1-9]\d*: .+", str(error))

    damage()


def test_a_cudnn_version_as_the_backend_reports_it():
    (rule,) = config_from(b"{version: 1, rules: [{engine: cudnn, cudnn_version: 90501}]}", "pins.yaml").rules
    assert rule.cudnn_version == "9.5.1"


def test_one_block_can_be_entered_again_nested_and_as_a_decorator(tmp_path):
    (path := tmp_path / "pins.yaml").write_text("{version: 1, exact: true}")
    block = engine_config(path)

    @block
    def is_exact_inside():
        return active.settings().config.exact

    for _ in range(2):
        with block:
            assert is_exact_inside() and active.settings().config.exact
        assert is_exact_inside() and not active.settings().config.exact
