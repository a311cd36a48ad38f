# C = alpha * Â B̂ᵀ + bias and D = prob * relu(C)², as cuDNN frontend nodes.
#
# An input is an earlier node or a tensor of the Problem. A node whose tensor is absent, or whose `when` (an activation,
# a grouping or a tensor) does not hold, hands on its first input. A node that no wanted output needs is left out.
version: 1
nodes:
  a_hat: {op: block_scale_dequantize, in: [a, sfa]}
  b_hat: {op: block_scale_dequantize, in: [b, sfb]}
  product: {op: matmul, in: [a_hat, b_hat], when: dense}
  expert_product: {op: moe_grouped_matmul, in: [product, b_hat, group_rows], when: contiguous}
  scaled: {op: mul, in: [expert_product, host_alpha]}
  batch_scaled: {op: mul, in: [scaled, alpha]}
  row_scaled: {op: mul, in: [batch_scaled, a_scale]}
  column_scaled: {op: mul, in: [row_scaled, b_scale]}
  x: {op: add, in: [column_scaled, bias]}
  rectified: {op: relu, in: [x], when: srelu}
  squared: {op: mul, in: [rectified, rectified], when: srelu}
  gated: {op: mul, in: [squared, prob]}
  peak: {op: reduction, in: [gated], mode: AMAX, when: dense}
  expert_peak: {op: reduction, in: [peak, group_rows], mode: AMAX, when: contiguous}
  normalized: {op: mul, in: [gated, norm_const]}
  rescaled: {op: div, in: [normalized, d_scale]}
  quantized: {op: block_scale_quantize, in: [rescaled], when: sfd}
outputs: {c: x, d: quantized, amax: expert_peak}
