"""Block-scaled GEMM fused with probability-gated squared ReLU."""

__version__ = "0.1.0"
