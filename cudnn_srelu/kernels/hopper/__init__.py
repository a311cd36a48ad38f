"""The Gluon GEMM for SM90.

Only wgmma's left operand can come from registers, so the weights go there and the kernel computes C transposed:
a consumer warpgroup owns slabs of 64 weight rows by one tile of tokens (rows of A).
"""
