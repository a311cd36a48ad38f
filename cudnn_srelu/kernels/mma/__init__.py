"""The GEMMs on `mma.sync` and `cp.async`, which every GPU from SM80 on has.

The weights are the left operand, so that a product can be as narrow as eight tokens. They travel packed through a ring
in shared memory, and are decoded in registers. Both operands are read as they are stored: the order of K within a chunk
is free as long as they agree, so each thread takes a run of neighbours from both.
"""
