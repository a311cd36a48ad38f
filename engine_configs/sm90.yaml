# Hopper: our tuned kernels, which docs/performance.md measures.
# `mma` takes a call only if it has few enough tokens to win. Tiles are left to the engines' cost models.
version: 1
rules:
  - engine: mma
    fallback: true
  - engine: hopper
    fallback: true
