"""Compiling and launching kernels. All of Triton's private host API is used here."""
