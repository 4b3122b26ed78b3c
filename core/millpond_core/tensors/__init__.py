"""The bridge to torch: arrays as tensors, copies to and from a GPU, and weights."""
