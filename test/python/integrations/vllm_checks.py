"""A model that vLLM loaded, against the oracle's reading of its folder. As a script, one of two ranks."""

import sys
from pathlib import Path
from unittest import mock

import oracle
import torch
import vllm_on_cpu
from mlp_oracle import assert_close, sample
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm_folders import EXPERTS, HIDDEN, TOP_K, Folder
from vllm_on_cpu import FLAG, call, configure, loaded

X = sample(9, HIDDEN, seed=0)


def served(model):
    """Its layers that are ours, by their names in the checkpoint."""
    return {
        name.replace("model.", "backbone.", 1).removesuffix(".routed_experts"): layer
        for name, layer in model.named_modules()
        if type(getattr(layer, "quant_method", None)).__name__.startswith("CudnnSrelu")
    }


def _shard(tensor, axis=0):
    return tensor.chunk(get_tensor_model_parallel_world_size(), axis)[get_tensor_model_parallel_rank()]


def check_linear(folder, name, layer):
    """This rank's result is the exact one, rounded once."""
    sources = [name.replace("qkv", part) for part in "qkv"] if "qkv" in name else [name]
    blocks, global_scales = zip(*map(folder.blocks, sources), strict=True)
    alpha = torch.cat([each.new_full((len(each),), scale) for each, scale in zip(blocks, global_scales, strict=True)])
    bias = folder.get(f"{name}.bias")
    columns = [torch.cat(blocks), alpha, torch.zeros_like(alpha) if bias is None else bias]
    if isinstance(layer, RowParallelLinear):
        matrix, bias = _shard(columns[0], 1), columns[2] * (layer.tp_rank == 0)
    elif name == "lm_head":
        padding = layer.num_embeddings_padded - len(alpha)
        matrix, alpha, bias = (_shard(torch.cat([each, 0 * each[:padding]])) for each in columns)
    else:
        parts = getattr(layer, "output_sizes", len(alpha))
        matrix, alpha, bias = (torch.cat([_shard(part) for part in each.split(parts)]) for each in columns)

    x = sample(5, matrix.shape[1], seed=1)
    with mock.patch.object(layer, "reduce_results", False, create=True):
        y = layer.quant_method.apply(layer, x) if name == "lm_head" else layer(x)[0]
    oracle.assert_stored(name, y[..., None], oracle.affine(oracle.product(x.double()[None], matrix[None]), alpha, bias))


def check_padding_tokens(folder, name, layer):
    """The id -1 adds nothing, whether or not it passes through `expert_map`."""
    ids = (torch.arange(len(X) * TOP_K, dtype=torch.int32) % (EXPERTS + 1) - 1).view(-1, TOP_K)
    weights = 0.5 + oracle.uniform(*ids.shape, seed=2).float()
    y = layer.forward_modular(X, weights, ids).float()
    torch.distributed.all_reduce(y)
    assert_close(y, folder.experts(name.removesuffix(".experts"), X.double(), ids, weights), name)


def check_model(config, model, path):
    """Returns the names of the layers that are ours."""
    folder, ours = Folder(path), served(model)
    for name, layer in ours.items():
        (check_padding_tokens if isinstance(layer, RoutedExperts) else check_linear)(folder, name, layer)
        assert {each for each, _ in layer.named_parameters(recurse=False)} <= {"bias", "e_score_correction_bias"}
    for index, kind in enumerate(config.model_config.hf_config.layers_block_type):
        if kind in ("mlp", "moe"):
            name = f"backbone.layers.{index}.mixer"
            y = call(config, model.model.layers[index].mixer, X.clone())
            assert_close(y, getattr(folder, kind)(name, X.double()), name)
    return set(ours)


def run_rank(rank, scratch, nvfp4, mxfp4, narrow):
    assert configure(nvfp4).model_config.quantization == "compressed-tensors"
    imported = [name for name in sys.modules if name.startswith("cudnn_srelu")]
    assert imported == ["cudnn_srelu_vllm"], f"without the flag, vLLM imported {imported}"

    runs = (
        (nvfp4, (), (EXPERTS, (256, 208)[rank])),  # even shards would have 232 columns: 14.5 blocks
        (mxfp4, (), (EXPERTS, (256, 224)[rank])),  # and here 240: 7.5 blocks
        (narrow, (), (EXPERTS, 32)),  # the second rank's experts are all padding
        (nvfp4, ("--enable-expert-parallel",), (EXPERTS // 2, 464)),
    )
    for index, (path, flags, shape) in enumerate(runs):
        config = configure(path, *FLAG, "--tensor-parallel-size", "2", *flags)
        with loaded(config, scratch / f"rendezvous{index}", rank) as model:
            assert len(check_model(config, model, path)) >= 9
            experts = served(model)["backbone.layers.3.mixer.experts"].cudnn_srelu
            assert (experts.num_experts, experts.intermediate_size) == shape


if __name__ == "__main__":
    with vllm_on_cpu.stubbed():
        run_rank(int(sys.argv[1]), *map(Path, sys.argv[2:]))
