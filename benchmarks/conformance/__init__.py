"""A conformance sweep over calls drawn from PyTorch's OpInfo database."""
