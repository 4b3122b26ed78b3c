"""The synchronous client. It imports torch only once it is asked for tensors."""
