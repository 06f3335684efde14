"""Decompositions of the special functions, most of them by fitted polynomials."""
