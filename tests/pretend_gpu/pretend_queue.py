"""The copies that a stream has been given and that nobody has waited for.

A copy that does not block the host is put off for as long as CUDA would allow: until its stream is
waited for, or the same stream uses its memory. So code that leaves out a wait sees the old bytes.
"""

import threading

import torch
from pretend_memory import same_memory


class Queue:
    def __init__(self):
        self._lock = threading.RLock()
        self._copies = []

    def add(self, target, source):
        with self._lock:
            self._copies.append((same_memory(target), same_memory(source)))

    def finish(self):
        with self._lock:
            if not self._copies:
                return
            with (
                torch._C.DisableTorchFunction(),
                torch._C._DisableTorchDispatch(),
                torch.inference_mode(),
            ):
                for target, source in self._copies:
                    target.copy_(source)
            self._copies.clear()

    def finish_if_it_uses(self, tensors):
        with self._lock:
            waiting = (each for copy in self._copies for each in copy)
            if any(torch._C._is_alias_of(each, other) for each in waiting for other in tensors):
                self.finish()
