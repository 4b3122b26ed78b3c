"""Puts the pretend GPU into torch, and mends the parts of torch that would see through it."""

import threading

import pretend_cuda
import pretend_driver
import pretend_graphs
import torch
from pretend_tensors import CudaRules, streams_told_of


def install():
    """Replaces `torch.cuda`, and puts this thread and all later ones under CUDA's rules."""
    for name, function in (pretend_cuda.FUNCTIONS | pretend_graphs.FUNCTIONS).items():
        setattr(torch.cuda, name, function)
    torch.Tensor.record_stream = lambda tensor, stream: streams_told_of(tensor).append(stream)
    torch._C._group_tensors_by_device_and_dtype = _group_by_device_and_dtype
    torch.optim.Optimizer._accelerator_graph_capture_health_check = _check_capturable
    pretend_driver.install()
    _apply_rules_to_backward_passes()
    _apply_rules_to_new_threads()
    CudaRules().__enter__()


def _group_by_device_and_dtype(lists, with_indices):
    """Optimizers move their tensors to these devices, and torch's own code would say "cpu"."""
    groups = {}
    for index, first in enumerate(lists[0]):
        grouped, indices = groups.setdefault((first.device, first.dtype), ([[] for _ in lists], []))
        for group, tensors in zip(grouped, lists, strict=True):
            group.extend(tensors[index : index + 1])
        if with_indices:
            indices.append(index)
    return groups


def _check_capturable(optimizer):
    is_capturable = all(group.get("capturable") for group in optimizer.param_groups)
    if torch.cuda.is_current_stream_capturing() and not is_capturable:
        raise RuntimeError(
            "Attempting CUDA graph capture of step() for an instance of "
            f"{type(optimizer).__name__} but param_groups' capturable is False."
        )


def _apply_rules_to_backward_passes():
    """Torch lifts the rules inside a call, but hooks and `Function.backward` must be under them."""
    run_backward = torch.autograd._engine_run_backward

    def run_under_the_rules(*args, **kwargs):
        with CudaRules():
            return run_backward(*args, **kwargs)

    torch.autograd._engine_run_backward = run_under_the_rules


def _apply_rules_to_new_threads():
    start = threading.Thread.start

    def start_under_the_rules(thread):
        run = thread.run

        def run_under_the_rules():
            with CudaRules():
                run()

        thread.run = run_under_the_rules
        start(thread)

    threading.Thread.start = start_under_the_rules
