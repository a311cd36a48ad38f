"""Device code. Decoding, encoding, tile scheduling and the epilogue serve both the Triton and the Gluon main loops."""
