"""The one way in which every module runs: a `Layer` and its tensors in, the result and its gradients out."""
