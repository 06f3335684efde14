"""Measuring the error of a tensor, and deciding how much is too much."""
