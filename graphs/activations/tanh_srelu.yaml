# f(X) = (s * tanh(r))², where r = relu(X) / s. srelu.yaml says how to read this.
#
# cuDNN's tanh node is the GPU's tanh.approx, which has 11 good bits. So r is cut into a head of at most 1/2 and a tail,
# and their tanhs are joined by the addition formula. The tail's cancels near 0, but by then the head's outweighs it.
version: 1
constants: {half: 0.5, one: 1, three: 3, five: 5, seven: 7, minus_two: -2}
common:
  rectified: {op: relu, in: [x]}
  ratio: {op: div, in: [rectified, tanh_clamp_scale]}
  head: {op: min, in: [ratio, half]}
  tail: {op: sub, in: [ratio, head]}
  # Lambert's continued fraction: with z = head², tanh(head) = head / (1 + z / (3 + z / (5 + z / 7))).
  z: {op: mul, in: [head, head]}
  fraction_7: {op: div, in: [z, seven]}
  level_5: {op: add, in: [fraction_7, five]}
  fraction_5: {op: div, in: [z, level_5]}
  level_3: {op: add, in: [fraction_5, three]}
  fraction_3: {op: div, in: [z, level_3]}
  level_1: {op: add, in: [fraction_3, one]}
  head_tanh: {op: div, in: [head, level_1]}
  # -tanh(tail) = (e - 1) / (e + 1), with e = exp(-2 tail).
  exponent: {op: mul, in: [tail, minus_two]}
  e: {op: exp, in: [exponent]}
  e_less_one: {op: sub, in: [e, one]}
  e_plus_one: {op: add, in: [e, one]}
  minus_tail_tanh: {op: div, in: [e_less_one, e_plus_one]}
  # tanh(a + b) = (tanh a + tanh b) / (1 + tanh a tanh b), with both signs changed.
  numerator: {op: sub, in: [minus_tail_tanh, head_tanh]}
  cross_term: {op: mul, in: [minus_tail_tanh, head_tanh]}
  denominator: {op: sub, in: [cross_term, one]}
  saturated: {op: div, in: [numerator, denominator]}
  clamped: {op: mul, in: [saturated, tanh_clamp_scale]}
value:
  squared: {op: mul, in: [clamped, clamped]}
grad_times_value:
  weighted: {op: mul, in: [clamped, grad]}
  gate_terms: {op: mul, in: [weighted, clamped]}
# f'(X) = 2 s tanh(r) (1 - tanh(r)²).
grad_times_slope:
  saturation: {op: mul, in: [saturated, saturated]}
  lost: {op: mul, in: [weighted, saturation]}
  flattened: {op: sub, in: [weighted, lost]}
  doubled: {op: add, in: [flattened, flattened]}
