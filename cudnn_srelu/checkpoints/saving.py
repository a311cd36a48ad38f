"""`save_pretrained` for a transformers model with packed layers.

The tensors are the model's own state. config.json adds what that lacks to give the same logits.
"""

import functools
import inspect
import json
import os
from typing import Any, NamedTuple

import torch

from cudnn_srelu.checkpoints.declaration import OWN_METHOD
from cudnn_srelu.checkpoints.names import transformers_models
from cudnn_srelu.checkpoints.tensor_files import read_json
from cudnn_srelu.files import replacing_model, user_path
from cudnn_srelu.nn.feed_forward import FeedForward
from cudnn_srelu.nn.linear import BlockScaledLinear
from cudnn_srelu.nn.projection import Projection

SAVED_VERSION = 1

# transformers passes over a quant_method that it does not know, and would leave every packed layer random.
# It does stop at a name for the weights' file that is none, and quotes it.
DETOUR = "this model has packed layers, so load it with cudnn_srelu.nn.from_pretrained"

_SWITCHES = ("quantize_activations", "allow_fp8")
_NOT_TAKEN = {"push_to_hub": "; call model.push_to_hub", "variant": "", "distributed_checkpoint": ""}


class SavedConfig(NamedTuple):
    modules: dict[str, dict[str, Any]]  # each packed one's switches
    buffer_dtypes: dict[str, str]  # of those that a model computes, such as rotary frequencies, and `.to` then rounds

    @classmethod
    def of(cls, model: torch.nn.Module) -> "SavedConfig":
        stored = model.state_dict().keys()
        return cls(
            {name: {key: bool(getattr(each, key)) for key in _SWITCHES} for name, each in _packed(model).items()},
            {
                name: str(each.dtype).removeprefix("torch.")
                for name, each in model.named_buffers()
                if name not in stored and each.is_floating_point()
            },
        )

    @classmethod
    def read(cls, declared: Any) -> "SavedConfig | None":
        """From config.json's `quantization_config`, if that is ours."""
        if not isinstance(declared, dict) or declared.get("quant_method") != OWN_METHOD:
            return None
        if (version := declared.get("version")) != SAVED_VERSION:
            raise ValueError(f"the model was saved in version {version}; this release reads version {SAVED_VERSION}")
        if lacking := [field for field in cls._fields if not isinstance(declared.get(field), dict)]:
            raise ValueError(f"config.json's quantization_config is damaged: it has no {lacking[0]}")
        return cls(*(declared[field] for field in cls._fields))

    def restore_buffers(self, model: torch.nn.Module) -> None:
        for name, buffer in model.named_buffers():
            if name in self.buffer_dtypes:
                buffer.data = buffer.to(getattr(torch, self.buffer_dtypes[name]))


def make_saveable(model: torch.nn.Module) -> None:
    """Gives our `save_pretrained` to each transformers model within `model` that has packed layers."""
    for each in transformers_models(model).values():
        if _packed(each):
            each.save_pretrained = functools.partial(save_pretrained, each)


def save_pretrained(model: Any, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
    """Takes the arguments of transformers' own, which writes the draft."""
    stock = type(model).save_pretrained
    if not _packed(model):
        stock(model, save_directory, *args, **kwargs)
        return
    given = inspect.signature(stock).bind(model, save_directory, *args, **kwargs).arguments
    kwargs = {**given.pop("kwargs", {}), **dict(list(given.items())[2:])}
    for name, hint in _NOT_TAKEN.items():
        if kwargs.get(name):
            raise ValueError(f"{name} was given, but a model with packed layers cannot be saved that way{hint}")
    _check_loadable(model)
    # The original format would split each tensor of the experts along its first axis, headers included.
    kwargs["save_original_format"] = False
    with replacing_model(user_path(save_directory)) as draft:
        stock(model, draft, **kwargs)
        if (file := draft / "config.json").exists():  # not for an adapter alone, nor on every rank
            declared = {"quant_method": OWN_METHOD, "version": SAVED_VERSION, **SavedConfig.of(model)._asdict()}
            config = read_json(file) | {"quantization_config": declared, "transformers_weights": DETOUR}
            file.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _packed(model: torch.nn.Module) -> dict[str, Any]:
    """Without an MLP that merging an adapter has unpacked: its state is that of the model's own."""
    ours = {name: each for name, each in model.named_modules() if isinstance(each, FeedForward | BlockScaledLinear)}
    return {name: each for name, each in ours.items() if any(isinstance(part, Projection) for part in each.modules())}


def _check_loadable(model: torch.nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, FeedForward) and (part := getattr(module.projections[0], "part", "1 of 1")) != "1 of 1":
            raise ValueError(f"{name} is only part {part} of its layer; save the model before sharding it")
        if isinstance(module, torch.nn.Linear) and getattr(module, "quantization_scheme", None) is not None:
            raise ValueError(f"{name} is still compressed-tensors' layer; convert with linears=True before saving")
