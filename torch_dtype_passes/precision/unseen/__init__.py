"""Trying a plan beyond the samples: on inputs that are made from them, and over a stream."""
