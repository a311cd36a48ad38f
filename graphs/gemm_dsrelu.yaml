# With X = alpha * Â B̂ᵀ + bias: D = grad * prob * f'(X) and dprob = Σₙ grad * f(X).
#
# gemm_srelu.yaml says how to read this.
version: 1
nodes:
  a_hat: {op: block_scale_dequantize, in: [a, sfa]}
  b_hat: {op: block_scale_dequantize, in: [b, sfb]}
  product: {op: matmul, in: [a_hat, b_hat]}
  scaled: {op: mul, in: [product, host_alpha]}
  batch_scaled: {op: mul, in: [scaled, alpha]}
  x: {op: add, in: [batch_scaled, bias]}
  prepared: {activation: common, in: [x]}
  weighted_value: {activation: grad_times_value, in: [grad]}
  gate_gradient: {op: reduction, in: [weighted_value], mode: ADD}
  weighted_slope: {activation: grad_times_slope, in: [grad]}
  times_prob: {op: mul, in: [weighted_slope, prob]}
  peak: {op: reduction, in: [times_prob], mode: AMAX}
  normalized: {op: mul, in: [times_prob, norm_const]}
  quantized: {op: block_scale_quantize, in: [normalized], when: sfd}
outputs: {d: quantized, dprob: gate_gradient, amax: peak}
