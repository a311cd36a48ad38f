"""vLLM's routed experts, on `SquaredReluExperts`. The router and the shared experts stay vLLM's."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.utils.math_utils import round_up

from cudnn_srelu.integrations.vllm.scheme import BLOCKS, MODULE, SHARD_UNIT, Scheme
from cudnn_srelu.nn import SquaredReluExperts, warm_up


def why_not_served(layer: RoutedExperts) -> str | None:
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    reasons = {
        f"their activation is {moe.activation.value}": moe.activation != MoEActivation.RELU2_NO_MUL,
        "their activation is clamped": moe.swiglu_limit is not None,
        "they have a bias": moe.has_bias,
        "routing weights multiply their input": layer.apply_router_weight_on_input,
        "LoRA is enabled": moe.is_lora_enabled,
        "load balancing moves them between ranks": parallel.enable_eplb,
        "all-to-all kernels bring them their tokens": parallel.use_all2all_kernels,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


class CudnnSreluExpertsMethod(FusedMoEMethodBase):
    def __init__(self, scheme: Scheme, moe: FusedMoEConfig) -> None:
        super().__init__(moe)
        self.scheme = scheme
        # Data-parallel and context-parallel ranks gather each other's tokens first.
        batch = get_current_vllm_config().scheduler_config.max_num_batched_tokens
        self.max_tokens = batch * moe.dp_size * moe.pcp_size

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """Only vLLM's own kernels read one."""

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, act_dtype: torch.dtype, moe_parallel_config: Any
    ) -> tuple[int, int]:
        """Even shards may split a block: 1856 / 8 is 14.5 of NVFP4's. So seven ranks take 256, and the last 64."""
        if moe_parallel_config.tp_size == 1 or intermediate_size_per_partition % SHARD_UNIT == 0:
            return hidden_size, intermediate_size_per_partition
        self.moe.tp_shard_with_padding = True
        return hidden_size, round_up(intermediate_size_per_partition, SHARD_UNIT)

    def create_weights(
        self,
        layer: RoutedExperts,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        inner, loader = intermediate_size_per_partition, extra_weight_attrs["weight_loader"]
        self.scheme.create(layer, "w13_", (num_experts, inner, hidden_size), (num_experts, 1), loader)
        self.scheme.create(layer, "w2_", (num_experts, hidden_size, inner), (num_experts,), loader)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        moe, block = self.moe, BLOCKS[self.scheme.format]
        up, down = (self.scheme.take(layer, stem, layer.local_num_experts) for stem in ("w13_", "w2_"))
        # Drop the loader's padding. A rank that has nothing else keeps a little, and adds zeros.
        padded = moe.intermediate_size_per_partition
        inner = min(padded, max(moe.intermediate_size - moe.tp_rank * padded, SHARD_UNIT))
        experts = SquaredReluExperts.from_weights(
            self.scheme.matrix(up.data[:, :inner], up.scales[:, :inner], up.multipliers),
            self.scheme.matrix(down.data[..., : inner // 2], down.scales[..., : inner // block], down.multipliers),
        )
        layer.add_module(MODULE, experts)
        # The router gives a padding token the id -1. That finds this last entry, not the last expert's.
        local_ids = layer.expert_map
        if local_ids is not None:
            local_ids = torch.nn.functional.pad(local_ids.to(up.data.device, torch.int32), (0, 1), value=-1)
        layer.register_buffer("local_ids", local_ids, persistent=False)
        warm_up(experts, max_tokens=self.max_tokens, dtype=moe.in_dtype, top_k=moe.experts_per_token)

    def apply(
        self,
        layer: RoutedExperts,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        ids = topk_ids if layer.local_ids is None else layer.local_ids[topk_ids]
        return getattr(layer, MODULE)(x, ids, topk_weights)
