"""The Gluon GEMM for SM90.

Only wgmma's left operand can come from registers, so the weights go there and the kernel computes C transposed:
a consumer warpgroup owns slabs of 64 weight rows by one tile of tokens (rows of A). A tile whose height is no
power of two is two or three strips that are, each with a wgmma of its own. K passes through shared memory in chunks,
which are decoded in steps: 64 of K for bf16, and 128 for FP8.
"""
