"""The path by which stored pickles of a sharded MLP name its place among the ranks."""

from cudnn_srelu.layer.op import Shard

__all__ = ["Shard"]
