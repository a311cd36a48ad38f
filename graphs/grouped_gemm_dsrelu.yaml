# With G = alpha * Â B̂ᵀ and the forward pass's C: D = G * prob * f'(C) and dprob = Σₙ G * f(C).
#
# gemm_srelu.yaml says how to read this. Only `explain` does: cuDNN would sum dprob and dbias with float atomics.
version: 1
nodes:
  a_hat: {op: block_scale_dequantize, in: [a, sfa]}
  b_hat: {op: block_scale_dequantize, in: [b, sfb]}
  expert_product: {op: moe_grouped_matmul, in: [a_hat, b_hat, group_rows]}
  grad: {op: mul, in: [expert_product, alpha]}
  x: {in: [saved_c]}
  prepared: {activation: common, in: [x]}
  weighted_value: {activation: grad_times_value, in: [grad]}
  gate_gradient: {op: reduction, in: [weighted_value], mode: ADD}
  weighted_slope: {activation: grad_times_slope, in: [grad]}
  times_prob: {op: mul, in: [weighted_slope, prob]}
  bias_gradient: {op: reduction, in: [times_prob, group_rows], mode: ADD}
  expert_peak: {op: reduction, in: [times_prob, group_rows], mode: AMAX}
  normalized: {op: mul, in: [times_prob, norm_const]}
  quantized: {op: block_scale_quantize, in: [normalized], when: sfd}
  activated: {activation: value, in: [x]}
  gated_activation: {op: mul, in: [activated, prob]}
outputs: {d: quantized, dprob: gate_gradient, dbias: bias_gradient, amax: expert_peak, recomputed: gated_activation}
