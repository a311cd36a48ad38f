"""`vllm serve MODEL --quantization cudnn_srelu`. vLLM finds `entry_point`, which imports the rest under the flag."""
