"""Comparing a graph's outputs with the right answer, for lowering and `verify`."""
