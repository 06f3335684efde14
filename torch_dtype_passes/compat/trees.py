"""Walking nested tuples, lists and dicts as torch does."""

from .lookup import private

tree_leaves = private("torch.utils._pytree", "tree_leaves")
tree_map = private("torch.utils._pytree", "tree_map")
