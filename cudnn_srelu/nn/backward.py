"""The backward pass of an MLP or of experts: the gradient of what was computed, with 1 for quantization's derivative.

Tensors go by name: "x", "gate" (`prob`, or the routing weights), "ids" for experts, "hidden" if the up GEMM's output
was kept, and each projection's under "up." and "down.". Whatever is as wide as the hidden values is freed early.
"""

from collections.abc import Collection
from typing import NamedTuple

import torch

from cudnn_srelu.api import gemm_dsrelu
from cudnn_srelu.api.gradients import multiply_by_slope
from cudnn_srelu.api.routing import Routed, combine, route
from cudnn_srelu.formats import BlockScaledTensor
from cudnn_srelu.nn.passes import Operand, expert_alpha, for_each_row, operand_of
from cudnn_srelu.nn.products import GroupedProducts, dense_products
from cudnn_srelu.nn.weights import Weights, from_storage, quantize_master, to_storage, values_of

Tensors = dict[str, torch.Tensor]

_PACKED = ("b", "sfb", "b_scale")
_BESIDE_THE_MATRIX = Weights._fields[1:]


class Options(NamedTuple):
    up_format: str
    down_format: str
    quantize_activations: bool
    allow_fp8: bool


def named_parts(name: str, operand: Operand) -> Tensors:
    if not isinstance(operand, BlockScaledTensor):
        return {name: operand}
    return {f"{name}.{role}": part for role, part in zip(_PACKED, to_storage(operand), strict=True)}


def named_weights(name: str, weights: Weights, master: torch.Tensor | None) -> Tensors:
    """A master weight is quantized again: under FSDP, keeping the result would keep every layer whole on each rank."""
    tensors = named_parts(name, weights.matrix) if master is None else {f"{name}.master": master}
    others = zip(_BESIDE_THE_MATRIX, weights[1:], strict=True)
    return tensors | {f"{name}.{field}": each for field, each in others if each is not None}


def _packed(saved: Tensors, name: str, format: str, batched: bool) -> BlockScaledTensor:
    data, scales, global_scale = (saved[f"{name}.{role}"] for role in _PACKED)
    return from_storage(data, scales, global_scale, format, batched)


class Backward:
    """For experts, `x`, `dy` and `gate` are by row of the grouped GEMMs."""

    def __init__(self, dy: torch.Tensor, saved: Tensors, options: Options) -> None:
        self.saved, self.options, self.dtype = saved, options, saved["x"].dtype
        self.x, self.dy, self.gate = saved["x"], dy.to(self.dtype).contiguous(), saved.get("gate")
        self.routes: Routed | None = None
        self.down = self._weights("down", options.down_format)
        if "ids" in saved:
            routing = saved["ids"], saved["gate"], self.down.matrix.shape[0]
            self.routes, self.dy = route(self.x, *routing), route(self.dy, *routing).gathered
            self.x, self.gate = self.routes.gathered, self.routes.row_weights
        self.products = (
            dense_products(self.x, self.down.matrix.shape[-1], options.allow_fp8)
            if self.routes is None
            else GroupedProducts(self.routes.ends)
        )

    def gradients(self, wanted: Collection[str]) -> Tensors:
        """At least those that are wanted, in any floating dtype."""
        is_deep = any(not name.startswith("down.") for name in wanted)
        found = self._up_gradients(wanted) if is_deep else {}
        if any(name.startswith("down.") for name in wanted):
            found |= self._down_gradients(wanted)
        return found

    def _up_gradients(self, wanted: Collection[str]) -> Tensors:
        up, products, found = self._weights("up", self.options.up_format), self.products, {}
        d_linear, d_gate = self._through_activation(up, "gate" in wanted)
        if d_gate is not None:
            found["gate"] = d_gate if self.routes is None else self._by_slot(d_gate, self.routes)
        if "x" in wanted:
            found["x"] = self._by_token(self._before_factors(products.input_gradient(d_linear, up.matrix), up))
        if "up.bias" in wanted:
            found["up.bias"] = products.bias_gradient(d_linear)
        if "up.master" in wanted:
            d_linear = products.along_tokens(d_linear)
            x = products.along_tokens(self._as_multiplied(self.x, up, self.dtype))
            found["up.master"] = products.weight_gradient(d_linear, x, self._gradient_dtype("up.master"))
        return found

    def _through_activation(self, up: Weights, for_gate: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The gradients of the up projection's output and of the gate."""
        d_hidden, hidden = self.products.input_gradient(self.dy, self.down.matrix), self.saved.get("hidden")
        quantized, routes = self.options.quantize_activations, self.routes
        # An expert's weight multiplies hidden values that are already quantized, of which the fusion knows nothing.
        exact = None
        if for_gate and quantized and routes is not None:
            exact = (self._hidden(torch.float32) * d_hidden).sum(1)
        d_hidden = self._before_factors(d_hidden, self.down)
        if hidden is not None and self.gate is None and hidden.dtype == torch.bfloat16:  # fp16 loses small squares
            return multiply_by_slope(d_hidden, hidden.contiguous()), None
        d_linear, d_gate = gemm_dsrelu(
            operand_of(self.x, up, quantized, routes),
            up.matrix,
            d_hidden,
            prob=self.gate,
            alpha=expert_alpha(up, quantized),
            bias=up.bias,
            offsets=None if routes is None else routes.ends,
            out_dtype=self.dtype,
            allow_fp8=self.options.allow_fp8,
        )
        return d_linear, (d_gate if exact is None else exact) if for_gate else None

    def _down_gradients(self, wanted: Collection[str]) -> Tensors:
        dy, products, found = self.dy, self.products, {}
        if self.routes is not None:
            dy = torch.mul(dy, self.routes.row_weights[:, None], out=torch.empty_like(dy))
        if "down.bias" in wanted:
            found["down.bias"] = products.bias_gradient(dy)
        if "down.master" in wanted:
            hidden = products.along_tokens(self._hidden(self.dtype))
            dtype = self._gradient_dtype("down.master")
            found["down.master"] = products.weight_gradient(products.along_tokens(dy), hidden, dtype)
        return found

    def _weights(self, name: str, format: str) -> Weights:
        master = self.saved.get(f"{name}.master")
        matrix = (
            _packed(self.saved, name, format, "ids" in self.saved)
            if master is None
            else quantize_master(master, format, self.saved.get(f"{name}.master_scale"))
        )
        return Weights(matrix, *(self.saved.get(f"{name}.{field}") for field in _BESIDE_THE_MATRIX))

    def _gradient_dtype(self, name: str) -> torch.dtype:
        """The grouped kernel writes any dtype, and the FP8 tensor cores serve only 16-bit results."""
        return self.dtype if self.routes is None else self.saved[name].dtype

    def _hidden(self, dtype: torch.dtype) -> torch.Tensor:
        """As the down projection multiplied them."""
        if "hidden" in self.saved:
            return self._as_multiplied(self.saved["hidden"], self.down, dtype)
        return self._values(_packed(self.saved, "hidden", self.options.down_format, False), self.down, dtype)

    def _as_multiplied(self, x: torch.Tensor, weights: Weights, dtype: torch.dtype) -> torch.Tensor:
        return self._values(operand_of(x, weights, self.options.quantize_activations, self.routes), weights, dtype)

    def _values(self, operand: Operand, weights: Weights, dtype: torch.dtype) -> torch.Tensor:
        alpha = expert_alpha(weights, self.options.quantize_activations)
        if not isinstance(alpha, torch.Tensor):
            return values_of(operand, dtype)
        return values_of(operand, torch.float32).mul_(for_each_row(alpha, self.routes)[:, None]).to(dtype)

    def _before_factors(self, gradient: torch.Tensor, weights: Weights) -> torch.Tensor:
        factors = weights.pre_quant_scale
        return gradient if factors is None else gradient.mul_(for_each_row(factors, self.routes))

    def _by_token(self, by_row: torch.Tensor) -> torch.Tensor:
        routes = self.routes
        return by_row if routes is None else combine(by_row, self.saved["ids"], routes.slot_rows, len(routes.ends))

    def _by_slot(self, d_gate: torch.Tensor, routes: Routed) -> torch.Tensor:
        if self.down.bias is not None:  # which the routing weights multiply too
            d_gate = d_gate + for_each_row(self.down.bias.float(), routes).mul_(self.dy).sum(1)
        d_gate = torch.where(routes.row_experts < len(routes.ends), d_gate, 0.0)
        return d_gate[routes.slot_rows].view(self.saved["ids"].shape)
