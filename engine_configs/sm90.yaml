# Hopper: our tuned kernels first, with their tiles left to the engine's cost model.
version: 1
rules:
  - engine: hopper
    fallback: true
