"""The GPU as the planner sees it. Under `--run-as`, torch would name another architecture."""

import torch

from cudnn_srelu.problem import describe_device


def local_gpu():
    return describe_device(torch.device("cuda"))
