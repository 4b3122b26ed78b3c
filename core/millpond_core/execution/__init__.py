"""Runs a function of tensors, such as a gradient step, as a CUDA graph, compiled, or eagerly.

`runner.py` is the place to start, and `choice.py` decides which of the three a config gets. Only
`settings` can be imported without torch.
"""
