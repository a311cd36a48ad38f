"""Mirrors of NVIDIA's classes and wrappers, and the way to put them in the `cudnn` module."""
