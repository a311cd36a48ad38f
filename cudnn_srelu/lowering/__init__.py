"""From a Problem to the launches and the workspace of our own kernels."""
