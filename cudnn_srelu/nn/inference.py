"""The forward pass of a layer with packed weights and 16-bit activations, when no gradient is wanted."""

from collections.abc import Callable

import torch

from cudnn_srelu.dispatch.layer_validation import LayerOptions
from cudnn_srelu.dispatch.layers import run_layer
from cudnn_srelu.dispatch.repeat import Repeat
from cudnn_srelu.nn.passes import project, project_experts
from cudnn_srelu.nn.weights import Weights, from_storage


def infer(
    tensors: dict[str, torch.Tensor], options: LayerOptions, remember: Callable[[Repeat], None] | None = None
) -> torch.Tensor:
    """The arguments are those of `run_layer`. To torch's compiler the whole layer is one op."""
    if torch.compiler.is_compiling():
        return _layer_op([each.detach() for each in tensors.values()], " ".join(tensors), *options)
    y = run_layer(tensors, options, remember)
    return _gemm_by_gemm(tensors, options) if y is None else y


def _gemm_by_gemm(tensors: dict[str, torch.Tensor], options: LayerOptions) -> torch.Tensor:
    def weights(name: str, format: str) -> Weights:
        parts = tensors[f"{name}.b"], tensors[f"{name}.sfb"], tensors[f"{name}.b_scale"]
        return Weights(from_storage(*parts, format, batched="ids" in tensors), tensors.get(f"{name}.bias"))

    up, down = weights("up", options.up_format), weights("down", options.down_format)
    how = False, options.out_dtype, options.allow_fp8
    if "ids" in tensors:
        return project_experts(tensors["x"], tensors["ids"], tensors["weights"], up, down, *how)[1]
    x = tensors["x"]
    return project(x.flatten(0, -2), up, down, *how, tensors.get("prob"))[1].view(x.shape)


@torch.library.custom_op("cudnn_srelu::layer", mutates_args=())
def _layer_op(
    tensors: list[torch.Tensor], names: str, up_format: str, down_format: str, out_dtype: torch.dtype, allow_fp8: bool
) -> torch.Tensor:
    by_name, options = (
        dict(zip(names.split(), tensors, strict=True)),
        LayerOptions(up_format, down_format, out_dtype, allow_fp8),
    )
    y = run_layer(by_name, options)
    return _gemm_by_gemm(by_name, options) if y is None else y


@_layer_op.register_fake
def _(
    tensors: list[torch.Tensor], names: str, up_format: str, down_format: str, out_dtype: torch.dtype, allow_fp8: bool
) -> torch.Tensor:
    return tensors[0].new_empty(tensors[0].shape, dtype=out_dtype)
