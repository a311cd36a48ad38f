"""The activations. A new one is an entry here, its device functions, and its graph nodes."""

from collections.abc import Callable
from typing import NamedTuple

import torch


class Activation(NamedTuple):
    """`value` and `derivative` are the reference: they take an fp32 X, and then the `scalars` in order."""

    value: Callable[..., torch.Tensor]
    derivative: Callable[..., torch.Tensor]
    device_function: str  # in kernels/activations.py, where `<name>_backward` is its derivative
    graph: str  # its nodes, in graphs/activations/<name>.yaml
    scalars: tuple[str, ...] = ()  # positive numbers that each call supplies, so that a new value builds nothing


def _soft_clamp(x: torch.Tensor, scale: float) -> torch.Tensor:
    return scale * torch.tanh(x.relu() / scale)


ACTIVATIONS = {
    "none": Activation(
        value=lambda x: x,
        derivative=torch.ones_like,
        device_function="identity",
        graph="none",
    ),
    "srelu": Activation(
        value=lambda x: x.relu().square(),
        derivative=lambda x: 2 * x.relu(),
        device_function="squared_relu",
        graph="srelu",
    ),
    "tanh_srelu": Activation(
        value=lambda x, scale: _soft_clamp(x, scale).square(),
        derivative=lambda x, scale: 2 * _soft_clamp(x, scale) / torch.cosh(x.relu() / scale).square(),
        device_function="clamped_squared_relu",
        graph="tanh_srelu",
        scalars=("tanh_clamp_scale",),
    ),
}
