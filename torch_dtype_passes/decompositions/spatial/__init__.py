"""Decompositions of convolution, pooling and resizing."""
