"""Walking nested tuples, lists and dicts as torch does."""

import dataclasses
from typing import Any

from .lookup import private

tree_flatten = private("torch.utils._pytree", "tree_flatten")
tree_leaves = private("torch.utils._pytree", "tree_leaves")
tree_map = private("torch.utils._pytree", "tree_map")


def leaf_paths(tree: object) -> list[list[str]]:
    """Returns, for each leaf, the keys, attributes and positions that lead to it."""
    try:
        pairs, _ = private("torch.utils._pytree", "tree_flatten_with_path")(tree)
    except ValueError:  # A class was registered without keys for its parts.
        return [[str(position)] for position, _ in enumerate(tree_leaves(tree))]
    return [[str(dataclasses.astuple(entry)[0]) for entry in path] for path, _ in pairs]


def by_path(tree: Any) -> dict[str, Any]:
    """Returns each leaf, under its path."""
    return dict(zip(map(".".join, leaf_paths(tree)), tree_leaves(tree), strict=True))
