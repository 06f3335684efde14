"""The private parts of a module."""

import torch


def share_members(owner: torch.nn.Module, other: torch.nn.Module) -> None:
    """The tables themselves are shared, so a tracer that swaps a weight swaps it in both."""
    for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(other)[table] = vars(owner)[table]
