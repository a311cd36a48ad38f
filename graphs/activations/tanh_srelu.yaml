# f(X) = (s * tanh(r))², where r = relu(X) / s. srelu.yaml says how to read this.
version: 1
value:
  rectified: {op: relu, in: [x]}
  ratio: {op: div, in: [rectified, tanh_clamp_scale]}
  saturated: {op: tanh, in: [ratio]}
  clamped: {op: mul, in: [saturated, tanh_clamp_scale]}
  squared: {op: mul, in: [clamped, clamped]}
grad_times_value:
  rectified: {op: relu, in: [x]}
  ratio: {op: div, in: [rectified, tanh_clamp_scale]}
  saturated: {op: tanh, in: [ratio]}
  clamped: {op: mul, in: [saturated, tanh_clamp_scale]}
  weighted: {op: mul, in: [clamped, grad]}
  gate_terms: {op: mul, in: [weighted, clamped]}
grad_times_slope:
  flattened: {op: tanh_backward, in: [weighted, ratio]}
  doubled: {op: add, in: [flattened, flattened]}
