"""Nested mappings of arrays, and their flat form keyed by path."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

Path: TypeAlias = tuple[str, ...]
Tree: TypeAlias = Any
"""A leaf (an array or a tensor), or a mapping of strings to trees."""


def flatten(tree: Tree, prefix: Path = ()) -> dict[Path, Any]:
    """Each leaf by its path. A bare leaf has the empty path."""
    if hasattr(tree, "ndim") or not isinstance(tree, Mapping):  # the first is far quicker
        return {prefix: tree}
    flat = {}
    for key, branch in tree.items():
        flat.update(flatten(branch, (*prefix, key)))
    return flat


def nest(flat: Mapping[Path, Any]) -> Tree:
    """The inverse of `flatten`."""
    if () in flat:
        return flat[()]
    tree: dict[str, Any] = {}
    for path, leaf in flat.items():
        branch = tree
        for key in path[:-1]:
            branch = branch.setdefault(key, {})
        branch[path[-1]] = leaf
    return tree


def map_tree(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Applies `function` to the matching leaves of trees that have one structure."""
    if not isinstance(tree, Mapping):
        return function(tree, *others)
    return {
        key: map_tree(function, branch, *(other[key] for other in others))
        for key, branch in tree.items()
    }


def at(tree: Tree, path: Path) -> Tree:
    for key in path:
        tree = tree[key]
    return tree


def dotted(path: Path) -> str:
    return ".".join(map(str, path))
