# f(X) = relu(X)².
#
# Each part is spliced into a fusion where that names it, and stands for its last node. A node may take `x`, an earlier
# node, or one of the activation's scalars. The backward fusion adds `grad`, and splices its two parts in this order.
version: 1
value:
  rectified: {op: relu, in: [x]}
  squared: {op: mul, in: [rectified, rectified]}
grad_times_value:
  rectified: {op: relu, in: [x]}
  weighted: {op: mul, in: [rectified, grad]}
  gate_terms: {op: mul, in: [weighted, rectified]}
grad_times_slope:
  doubled: {op: add, in: [weighted, weighted]}
