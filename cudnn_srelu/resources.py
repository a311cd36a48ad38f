"""Where the shipped YAML files are."""

from pathlib import Path
from typing import Literal


def data_folder(name: Literal["graphs", "engine_configs"]) -> Path:
    """A wheel carries the folder inside the package; a checkout has it at the top level."""
    package = Path(__file__).parent
    installed = package / "data" / name
    return installed if installed.is_dir() else package.parent / name
