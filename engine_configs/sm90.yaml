# Hopper: our tuned kernels, which docs/performance.md measures.
# Their tiles are left to the engine's cost model.
version: 1
rules:
  - engine: hopper
    fallback: true
