"""Finds the dynamic sizes at which a trace would be wrong, so that its graph can stop there."""
