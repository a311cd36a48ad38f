"""Which files of a folder are the model's own. Users keep data, notes and scripts beside them."""

import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from cudnn_srelu.checkpoints.json_files import CONFIG, Json, mapping, read_json

OTHER_WEIGHTS = ("*.bin", "*.pt", "*.pth", "*.gguf", "*.h5", "*.msgpack", "*.onnx", "*.nemo")
WEIGHTS = ("*.safetensors", "*.safetensors.index.json", *OTHER_WEIGHTS)

TEMPLATES = "additional_chat_templates"
# A loader reads each of these if it finds it, so another model's must not stay beside a new tokenizer.
TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "*.tiktoken", "tokenizer.model*", "tiktoken.model", "*piece*.model"),
    *("spm.model", "chat_template.jinja", "chat_template.json", TEMPLATES),
)
_CONFIGS = ("generation_config.json", "*processor_config.json", "feature_extractor*.json")
_LICENCE_AND_CARD = ("licen[cs]e*", "notice*", "use_policy*", "usage_policy*", "readme.md")
_CARD_PARTS = ("bias.md", "explainability.md", "privacy.md", "safety.md")  # NVIDIA's cards link to these.
_SERVER_PLUGINS = ("*_reasoning_parser.py", "*_tool*_parser*.py")

_RELATIVE_IMPORT = re.compile(rb"^\s*from\s+\.(?:(\w+)|\s+import\s+([\w, ]+))", re.MULTILINE)


def is_one_of(name: str, patterns: Iterable[str]) -> bool:
    return not name.startswith(".") and any(fnmatchcase(name.lower(), pattern) for pattern in patterns)


def own_files(folder: Path) -> list[str]:
    """Returns the names of the tokenizer, templates, configs, code, licence and card, but not of config.json."""
    patterns = (*TOKENIZER, *_CONFIGS, *_LICENCE_AND_CARD, *_CARD_PARTS, *_SERVER_PLUGINS)
    files = [each for each in folder.iterdir() if each.is_file() and is_one_of(each.name, patterns)]
    names = {each.relative_to(folder).as_posix() for each in (*files, *folder.glob(f"{TEMPLATES}/[!.]*.jinja"))}
    for config in (CONFIG, *(name for name in sorted(names) if name.endswith("_config.json"))):
        names |= code_of(read_json(folder / config), lambda name: folder / name).keys()
    return sorted(names)


def code_of(config: Json, find: Callable[[str], Path | None]) -> dict[str, bytes]:
    """Returns the modules that a config's `auto_map` names, and those that they import, as far as `find` has them."""
    pending = [module for each in code_references(config) if (module := module_of(each))]
    code, seen = {}, set()
    while pending:
        if (name := pending.pop()) not in seen and (file := find(name)) is not None and file.is_file():
            code[name] = file.read_bytes()
            for module, members in _RELATIVE_IMPORT.findall(code[name]):
                pending += [f"{each.decode()}.py" for each in re.findall(rb"\w+", module or members)]
        seen.add(name)
    return code


def code_references(config: Json) -> list[str]:
    """Returns each `module.Class` in the `auto_map` of a config or of its parts. A tokenizer's come in pairs."""
    entries = [each for part in (config, *config.values()) for each in mapping(mapping(part).get("auto_map")).values()]
    references = [each for entry in entries for each in (entry if isinstance(entry, list) else [entry])]
    return [each for each in references if isinstance(each, str)]


def module_of(reference: object) -> str | None:
    """Returns the file that a reference names, unless that lies in another repository, as in `repo--module.Class`."""
    found = re.fullmatch(r"(\w[\w-]*)\.\w+", str(reference))
    return f"{found[1]}.py" if found and "--" not in found[1] else None
