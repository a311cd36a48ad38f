# f(X) = relu(X)².
#
# Each part is spliced into a fusion where that names it, and stands for its last node. Both fusions start with `common`.
# A node may take `x`, an earlier node, one of the activation's scalars, or one of the file's `constants`. The backward
# fusion adds `grad`, and splices its two parts in this order.
version: 1
common:
  rectified: {op: relu, in: [x]}
value:
  squared: {op: mul, in: [rectified, rectified]}
grad_times_value:
  weighted: {op: mul, in: [rectified, grad]}
  gate_terms: {op: mul, in: [weighted, rectified]}
grad_times_slope:
  doubled: {op: add, in: [weighted, weighted]}
