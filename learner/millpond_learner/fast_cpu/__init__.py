"""Code that exists only to make small networks train faster on a CPU.

Nothing here changes a result. Tests hold it to autograd's weights, moments and metrics.
"""
