"""PyTorch modules on the fused kernels, and ways into them from models and checkpoints."""

from cudnn_srelu.nn.experts import SquaredReluExperts
from cudnn_srelu.nn.linear import BlockScaledLinear
from cudnn_srelu.nn.loading.conversion import convert
from cudnn_srelu.nn.loading.export import export
from cudnn_srelu.nn.loading.pretrained import from_pretrained
from cudnn_srelu.nn.mlp import SquaredReluMLP
from cudnn_srelu.nn.warming import warm_up

__all__ = [
    "BlockScaledLinear",
    "SquaredReluExperts",
    "SquaredReluMLP",
    "convert",
    "export",
    "from_pretrained",
    "warm_up",
]
