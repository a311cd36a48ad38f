"""What every module's `forward` calls."""

import torch
from torch.compiler import is_dynamo_compiling

from cudnn_srelu import compat
from cudnn_srelu.dispatch.call import run_if_warm
from cudnn_srelu.layer.autograd import DIFFERENTIABLE, WithGradient
from cudnn_srelu.layer.describe import LAYER
from cudnn_srelu.layer.inputs import as_rows, prob_by_row, routing_by_row
from cudnn_srelu.layer.op import Shard, forward_pass
from cudnn_srelu.problem.layer import Layer, LayerOptions


def run_layer(
    names: tuple[str, ...],
    tensors: tuple[torch.Tensor, ...],
    formats: tuple[str, ...],
    shape: tuple[int, ...],
    options: LayerOptions,
    shard: Shard | None = None,
) -> torch.Tensor:
    """Returns a layer's result for a user's inputs, which come first in `tensors`.

    `problem/layer.py` lists the names. `formats` has each stage's, and `shape` is that of the first one's weights.
    """
    signature = None
    if shard is None and not is_dynamo_compiling():  # What any other tracer passes matches no prepared call.
        # Only inputs that passed every check unchanged ever run under this, so others like them need none.
        signature = names, formats, shape, options, torch.is_grad_enabled()
        if made := run_if_warm(LAYER, signature, tensors):
            return made["y"]

    x, given = tensors[0], dict(zip(names, tensors, strict=True))
    rows, out_dtype = as_rows(x, shape[-1], given["up.b" if "up.b" in given else "up.master"].device)
    inputs = {"x": rows}
    if "prob" in given:
        inputs["prob"] = prob_by_row(given["prob"], x)
    if "ids" in given:
        inputs["ids"], inputs["weights"] = routing_by_row(given["ids"], given["weights"], x)
    layer, checked = Layer(formats, options, out_dtype), given | inputs

    is_training = torch.is_grad_enabled()
    if trained := [name for name in DIFFERENTIABLE if is_training and name in checked and checked[name].requires_grad]:
        checked["x"] = rows.flatten(0, -2)
        y = WithGradient.apply(layer, shard, checked, " ".join(trained), *(checked[name] for name in trained))
    else:
        if signature and (compat.is_autocasting() or any(each is not given[name] for name, each in inputs.items())):
            signature = None
        y = forward_pass(layer, checked, shard, signature)["y"]
    return y if y.ndim == x.ndim else y.view(*x.shape[:-1], y.shape[-1])
