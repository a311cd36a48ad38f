"""The two descriptions that planning works from, Problem and Device, and the tables that give a Problem its meaning."""

from cudnn_srelu.problem.activations import ACTIVATIONS, Activation
from cudnn_srelu.problem.device import CPU, KNOWN_GPUS, Device, describe_device
from cudnn_srelu.problem.problem import Grouping, Matrix, Problem, Scalars, Scales, Tensors, Vector, format_of
from cudnn_srelu.problem.roles import ROLES, Role

__all__ = [
    "ACTIVATIONS",
    "CPU",
    "KNOWN_GPUS",
    "ROLES",
    "Activation",
    "Device",
    "Grouping",
    "Matrix",
    "Problem",
    "Role",
    "Scalars",
    "Scales",
    "Tensors",
    "Vector",
    "describe_device",
    "format_of",
]
