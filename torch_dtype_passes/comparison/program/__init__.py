"""A PyTorch module or program as the source of right answers."""
