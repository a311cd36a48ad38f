# With X = alpha * Â B̂ᵀ + bias: D = 2 * grad * prob * relu(X) and dprob = Σₙ grad * relu(X)².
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
  rectified: {op: relu, in: [x]}
  weighted: {op: mul, in: [rectified, grad]}
  gate_terms: {op: mul, in: [weighted, rectified]}
  gate_gradient: {op: reduction, in: [gate_terms], mode: ADD}
  doubled: {op: add, in: [weighted, weighted]}
  gated: {op: mul, in: [doubled, prob]}
  peak: {op: reduction, in: [gated], mode: AMAX}
  normalized: {op: mul, in: [gated, norm_const]}
  quantized: {op: block_scale_quantize, in: [normalized], when: sfd}
outputs: {d: quantized, dprob: gate_gradient, amax: peak}
