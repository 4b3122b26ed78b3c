"""The `Policy` interface, the built-in policies, and the networks that they are made of.

Only `settings`, `spaces` and `inputs` can be imported without torch.

A module's attribute names are the keys of its stored weights, and a checkpoint matches the
optimiser's moments to parameters by their order. So neither may change. The order in which layers
are made decides which weights a seed gives.

Code that acts takes a batch's size from `shape[0]`, since `len` would fix it in an exported policy.
"""
