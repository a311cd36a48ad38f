version: 1
rules:
  - match: {arch: cpu, format: mxfp4, m: 8, n: 32, k: 64, l: 1, operation: forward, grouping: dense, a_dtype: e2m1, d_dtype: bf16}
    engine: reference
    knobs: {}
    fallback: true
    tuned_on: {gpu: none, driver: none, cuda: none, cudnn: 9.19.0, cudnn_frontend: 1.35.1, cudnn_srelu: 0.1.0, torch: 2.13.0+cpu, triton: 3.6.0, python: 3.11.7}
