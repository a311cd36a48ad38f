"""The Gluon GEMM for SM90.

Only wgmma's left operand can come from registers, so the weights go there and the kernel computes C transposed:
a consumer warpgroup owns slabs of 64 weight rows by one tile of tokens (rows of A). K passes through shared memory in
chunks, which are decoded in steps: 64 of K for bf16, and 128 for FP8. Gluon's tensors are powers of two, so a tile of
any other height reaches the epilogue as several strips.
"""
