"""What a transformers model with packed layers needs, and has no hook for."""

import functools
import math
from typing import Any

from cudnn_srelu.checkpoints.names import transformers_models
from cudnn_srelu.checkpoints.release import ATTRIBUTE, Release
from cudnn_srelu.checkpoints.saving import foreign_layers, packed_modules, save_pretrained
from cudnn_srelu.nn.projection import Projection


def equip(model: Any, release: Release) -> None:
    """Gives a transformers model what it carries, and the methods that must know of packed layers."""
    from cudnn_srelu.checkpoints.quantizer import PackedConfig, PackedQuantizer

    is_packed = bool(packed_modules(model))
    for each in transformers_models(model).values():
        if each is model or packed_modules(each):
            setattr(each, ATTRIBUTE, release if each is model else Release(sources=release.sources))
            each.save_pretrained = functools.partial(save_pretrained, each)
            each.num_parameters = functools.partial(num_parameters, each)
    if is_packed:
        # peft's prepare_model_for_kbit_training knows a fixed list of methods, and only this flag has no other effect.
        model.hqq_quantized = True
        if not isinstance(vars(model).get("hf_quantizer"), PackedQuantizer) and not foreign_layers(model):
            model.hf_quantizer = PackedQuantizer(PackedConfig())


def num_parameters(model: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    """transformers' own count, and the packed weights, which are buffers."""
    packed = (each for each in model.modules() if isinstance(each, Projection) and each.master is None)
    count = 0 if only_trainable else sum(math.prod(each.shape) for each in packed)
    return count + type(model).num_parameters(model, only_trainable, exclude_embeddings)
