# SM121: cuDNN's heuristics first. Its backward and grouped graphs run only by a user's pin.
version: 1
rules:
  - match: {operation: forward, grouping: [dense, masked]}
    engine: cudnn
    fallback: true
