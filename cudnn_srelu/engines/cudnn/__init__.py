"""The two engines that run the graph in cuDNN: on the operands as they are, and on operands expanded to bf16."""
