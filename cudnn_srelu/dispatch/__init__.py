"""From a call's named tensors to a Problem, its plan and its launch."""
