# C = alpha * Â B̂ᵀ + bias and D = prob * f(C), as cuDNN frontend nodes.
#
# An input is an earlier node, a tensor of the Problem, or a number passed by value. A node whose tensor is absent, or
# whose `when` (a grouping or a tensor) does not hold, hands on its first input. A node that no wanted output needs is
# left out. `activation` splices in that part of the activation's file in activations/; an empty part hands on the input.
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
  prepared: {activation: common, in: [x]}
  activated: {activation: value, in: [x]}
  times_prob: {op: mul, in: [activated, prob]}
  peak: {op: reduction, in: [times_prob], mode: AMAX, when: dense}
  expert_peak: {op: reduction, in: [peak, group_rows], mode: AMAX, when: contiguous}
  normalized: {op: mul, in: [times_prob, norm_const]}
  rescaled: {op: div, in: [normalized, d_scale]}
  quantized: {op: block_scale_quantize, in: [rescaled], when: sfd}
outputs: {c: x, d: quantized, amax: expert_peak}
