# Every key of version 1.
version: 1
exact: true
rules:
  - match: &decode {arch: sm90, format: nvfp4, m: [1, 16], n: 21504, k: 4096, l: 1}
    engine: hopper
    knobs: {method: decode, tile_m: 16, tile_n: 64, chunk: 256, splits: 2}
  - match: {<<: *decode, arch: [sm80, sm89]}
    engine: triton
    knobs: {operands: streamed, tile_m: 32, tile_n: 64}
  - match: {arch: sm100, operation: forward, grouping: masked, expected_m: [1, 64]}
    engine: cudnn
    knobs: {engine_id: 9, KERNEL_CFG: 4, exact_shape: true}
    cudnn_version: "9.29"
    fallback: true
  - match: {arch: cpu, a_dtype: bf16, d_dtype: fp32, activation: none, bias: false}
    engine: reference
