"""What the Gluon GEMMs share after their main loops. They all hold accumulators transposed: (weight rows, tokens)."""
