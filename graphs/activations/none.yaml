# f(X) = X. srelu.yaml says how to read this.
version: 1
common: {}
value: {}
grad_times_value:
  gate_terms: {op: mul, in: [x, grad]}
grad_times_slope: {}
