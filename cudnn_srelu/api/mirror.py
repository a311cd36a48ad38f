"""The path by which files that release 0.1 pickled name the type of a wrapper's result."""

from cudnn_srelu.api.nvidia.mirror import TupleDict

__all__ = ["TupleDict"]
