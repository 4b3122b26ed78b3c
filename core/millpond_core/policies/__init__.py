"""The `Policy` interface, the built-in policies, and the networks that they are made of.

Start at `base`. Only `settings`, `opponents` and `spaces` can be imported without torch.

A module's attribute names are the keys of its stored weights and of their optimiser's state, so a
new name needs a migration. The order in which layers are made decides which weights a seed gives.

Every module here is static: it keeps no Python state, and nothing in it depends on a tensor's
values for its shapes or its branches. `millpond_core.execution` says what that is for.

Code that acts takes a batch's size from `shape[0]`, since `len` would fix it in an exported policy.
"""
