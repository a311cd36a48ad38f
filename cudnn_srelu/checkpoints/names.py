"""Which of a checkpoint's names belong to which of a model's modules."""

import sys
from typing import Any

import torch

from cudnn_srelu.checkpoints.tensor_files import TensorFiles, join

_DRAFT_HEAD = "mtp"  # a root whose layers are numbered like the model's own


def transformers_models(model: torch.nn.Module) -> dict[str, Any]:
    """Those within `model`, outermost first. There are none unless someone has imported transformers."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None:
        return {}
    return {name: each for name, each in model.named_modules() if isinstance(each, modeling.PreTrainedModel)}


class Names:
    """Within a transformers model, at any depth of `model`, names resolve by transformers' own renamings."""

    def __init__(self, model: torch.nn.Module, files: TensorFiles, key_mapping: dict[str, str] | None = None) -> None:
        self._files = files
        self.renamed: dict[str, str] = {}  # by stored prefix: what transformers calls it, within its model
        self._stored: dict[str, str] = {}  # by module name
        self._module_of: dict[str, str] = {}  # the inverse
        self._rewritten: set[str] = set()
        roots: list[str] = []
        for root, owner in transformers_models(model).items():
            if not any(not outer or root.startswith(f"{outer}.") for outer in roots):
                roots.append(root)
                self._resolve(root, owner, key_mapping)

    def _resolve(self, root: str, owner: Any, key_mapping: dict[str, str] | None) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

        transforms = get_model_conversion_mapping(owner, key_mapping)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        modules, base = dict(owner.named_modules(remove_duplicate=False)), owner.base_model_prefix
        for prefix in filter(None, self._files.children):
            key = f"{prefix}.weight"
            renamed = self.renamed[prefix] = rename_source_key(key, renamings, [])[0].removesuffix(".weight")
            spellings = (renamed, renamed.removeprefix(f"{base}."), f"{base}.{renamed}", prefix)
            if (name := next((each for each in spellings if each in modules), None)) is not None:
                self._stored[join(root, name)], self._module_of[prefix] = prefix, join(root, name)
                if rename_source_key(key, renamings, converters)[1] is not None:
                    self._rewritten.add(prefix)

    def stored(self, module: str) -> str | None:
        """The prefix of a module's tensors. Outside transformers, the two may differ in their root."""
        if (prefix := self._stored.get(module)) is not None:
            return prefix
        children = self._files.children
        roots = ("", *children.get("", set()) - {_DRAFT_HEAD})
        found = {join(root, rest) for root in roots for rest in (module, module.partition(".")[2]) if rest}
        found = {module} if module in children else found & children.keys()
        found = {prefix for prefix in found if prefix not in self._module_of}
        return found.pop() if len(found) == 1 else None

    def module(self, prefix: str) -> str | None:
        """The module that transformers would load a prefix's tensors into."""
        return self._module_of.get(prefix)

    def check_taken_as_stored(self, prefix: str) -> None:
        if prefix in self._rewritten:
            raise ValueError(
                f"transformers rearranges {prefix}.weight as it loads, which cannot be done to packed data"
            )
