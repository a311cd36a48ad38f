"""A call of an MLP or of experts under autograd: what the forward pass keeps, and how the backward pass is run."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from cudnn_srelu.dispatch.layer_validation import LayerOptions
from cudnn_srelu.nn.backward import Backward, Options, named_parts, named_weights
from cudnn_srelu.nn.inference import infer
from cudnn_srelu.nn.passes import Operand, Shard, project, project_experts
from cudnn_srelu.nn.weights import Weights

_DIFFERENTIABLE = ("x", "gate", "up.master", "up.bias", "down.master", "down.bias")


class Call(NamedTuple):
    """Everything about a call that takes no gradient itself. A gate is `prob`, or with `ids` the routing weights."""

    up: Weights
    down: Weights
    ids: torch.Tensor | None
    quantize_activations: bool
    out_dtype: torch.dtype
    allow_fp8: bool
    shard: Shard | None

    def run(
        self, x: torch.Tensor, gate: torch.Tensor | None, masters: tuple[torch.Tensor | None, torch.Tensor | None]
    ) -> torch.Tensor:
        inputs = (x, gate, masters[0], self.up.bias, masters[1], self.down.bias)
        trained = [each is not None and each.requires_grad for each in inputs]
        if not (torch.is_grad_enabled() and any(trained)):
            return self.forward(x, gate, False)[1]
        # All other gradients can do with the fusion, which computes the hidden values again.
        keeps_hidden = trained[4] or (trained[1] and self.ids is not None and self.quantize_activations)
        return _WithGradient.apply(self, keeps_hidden, *inputs)

    def forward(
        self, x: torch.Tensor, gate: torch.Tensor | None, keeps_hidden: bool
    ) -> tuple[Operand | None, torch.Tensor]:
        up, down, hidden = self.up, self.down, None
        if self.shard is not None and self.shard.rank > 0:
            down = Weights(down.matrix, None, down.input_scale, down.pre_quant_scale)  # the sum takes one bias
        how = self.quantize_activations, self.out_dtype, self.allow_fp8
        has_factors = up.pre_quant_scale is not None or down.pre_quant_scale is not None
        by_row = up.matrix.is_scaled_by_row or down.matrix.is_scaled_by_row
        if not (keeps_hidden or self.quantize_activations or has_factors or by_row):
            y = self._as_one_plan(x, gate, up, down)
        elif self.ids is not None and gate is not None:
            hidden, y = project_experts(x, self.ids, gate, up, down, *how)
        else:
            hidden, y = project(x, up, down, *how, gate)
        return hidden if keeps_hidden else None, _summed(y, self.shard)

    def _as_one_plan(self, x: torch.Tensor, gate: torch.Tensor | None, up: Weights, down: Weights) -> torch.Tensor:
        given = {"x": x, "ids": self.ids, "prob" if self.ids is None else "weights": gate}
        for name, weights in (("up", up), ("down", down)):
            given = given | named_parts(name, weights.matrix) | {f"{name}.bias": weights.bias}
        tensors = {name: each for name, each in given.items() if each is not None}
        return infer(tensors, LayerOptions(up.matrix.format, down.matrix.format, self.out_dtype, self.allow_fp8))


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        call: Call,
        keeps_hidden: bool,
        x: torch.Tensor,
        gate: torch.Tensor | None,
        up_master: torch.Tensor | None,
        up_bias: torch.Tensor | None,
        down_master: torch.Tensor | None,
        down_bias: torch.Tensor | None,
    ) -> torch.Tensor:
        hidden, y = call.forward(x, gate, keeps_hidden)
        saved = {name: each for name, each in (("x", x), ("gate", gate), ("ids", call.ids)) if each is not None}
        saved = saved | named_weights("up", call.up, up_master) | named_weights("down", call.down, down_master)
        if hidden is not None:
            saved = saved | named_parts("hidden", hidden)
        ctx.save_for_backward(*saved.values())
        ctx.names, ctx.shard = " ".join(saved), call.shard
        ctx.options = call.up.matrix.format, call.down.matrix.format, call.quantize_activations, call.allow_fp8
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        wanted = [name for name, needed in zip(_DIFFERENTIABLE, ctx.needs_input_grad[2:], strict=True) if needed]
        run = _gradients_op if torch.compiler.is_compiling() else _gradients
        found = dict(zip(wanted, run(dy, list(ctx.saved_tensors), ctx.names, " ".join(wanted), *ctx.options)))  # noqa: B905
        for name in ("x", "gate"):
            if name in found:
                found[name] = _summed(found[name], ctx.shard)
        return None, None, *(found.get(name) for name in _DIFFERENTIABLE)


def _gradients(
    dy: torch.Tensor,
    tensors: list[torch.Tensor],
    names: str,
    wanted: str,
    up_format: str,
    down_format: str,
    quantize_activations: bool,
    allow_fp8: bool,
) -> list[torch.Tensor]:
    """To torch's compiler this is one op, so a compiled step launches and frees just as an eager one does."""
    saved = dict(zip(names.split(), tensors, strict=True))
    options = Options(up_format, down_format, quantize_activations, allow_fp8)
    with torch.no_grad(), torch.autocast(dy.device.type, enabled=False):
        found = Backward(dy, saved, options).gradients(wanted.split())
    return [found.pop(name).to(saved[name].dtype).contiguous() for name in wanted.split()]


_gradients_op = torch.library.custom_op("cudnn_srelu::layer_gradients", _gradients, mutates_args=())


@_gradients_op.register_fake
def _(dy: torch.Tensor, tensors: list[torch.Tensor], names: str, wanted: str, *options: Any) -> list[torch.Tensor]:
    saved = dict(zip(names.split(), tensors, strict=True))
    return [saved[name].new_empty(saved[name].shape) for name in wanted.split()]


def _summed(partial: torch.Tensor, shard: Shard | None) -> torch.Tensor:
    if shard is not None:
        dist.all_reduce(partial, group=shard.group)
    return partial
