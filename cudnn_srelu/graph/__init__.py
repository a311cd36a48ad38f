"""The fusion as a cuDNN frontend graph. Only `builder` imports the frontend."""

from cudnn_srelu.graph.nodes import describe

__all__ = ["describe"]
