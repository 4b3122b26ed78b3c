"""Nested mappings of arrays, and their flat form keyed by `KeyPath`."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeAlias

from millpond_core.errors import refuse_config

_DEEPEST = 100

KeyPath: TypeAlias = tuple[str, ...]
"""The keys that lead to a leaf, such as ("obs", "lidar")."""

Tree: TypeAlias = Any
"""A leaf (an array or a tensor), or a mapping of strings to trees."""


def flatten(
    tree: Tree, prefix: KeyPath = (), refuse: Callable[[str], NoReturn] = refuse_config
) -> dict[KeyPath, Any]:
    """Returns each leaf by its key path. A bare leaf has the empty key path.

    `refuse` is called with the reason if the tree is too deep, as one that holds itself is.
    """
    if type(tree) is not dict and _is_a_leaf(tree):
        return {prefix: tree}
    if len(prefix) >= _DEEPEST:
        refuse(f'"{dotted(prefix[:3])}..." is nested more than {_DEEPEST} deep: flatten it')
    flat = {}
    for key, branch in tree.items():
        if _is_a_leaf(branch):
            flat[*prefix, key] = branch
        else:
            flat.update(flatten(branch, (*prefix, key), refuse))
    return flat


def nest(flat: Mapping[KeyPath, Any]) -> Tree:
    """Undoes `flatten`."""
    if () in flat:
        return flat[()]
    tree: dict[str, Any] = {}
    for path, leaf in flat.items():
        if len(path) == 1:
            tree[path[0]] = leaf
            continue
        branch = tree
        for key in path[:-1]:
            branch = branch.setdefault(key, {})
        branch[path[-1]] = leaf
    return tree


def map_tree(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Applies `function` to the matching leaves of trees that have one structure."""
    if type(tree) is not dict and not isinstance(tree, Mapping):
        return function(tree, *others)
    return {
        key: map_tree(function, branch, *(other[key] for other in others))
        for key, branch in tree.items()
    }


def _is_a_leaf(tree: Tree) -> bool:
    """Tests for arrays and numbers first, which is far quicker than for an abstract class."""
    return hasattr(tree, "ndim") or isinstance(tree, (int, float)) or not isinstance(tree, Mapping)


def at(tree: Tree, path: KeyPath) -> Tree:
    """Returns the leaf or the branch at `path`."""
    for key in path:
        tree = tree[key]
    return tree


def dotted(path: KeyPath) -> str:
    """Returns the name that users know a key path by, such as "obs.lidar"."""
    return ".".join(map(str, path))
