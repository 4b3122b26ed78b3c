"""TorchRL's side: an insert and then a prioritized draw of slices, in one process."""

import itertools

import torch
import work
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, PrioritizedSliceSampler, ReplayBuffer


def draw_rate(device: str, threads: int) -> float:
    torch.set_num_threads(threads)
    size, stored = work.BATCH["vector"], work.STORED["vector"]
    # As if all steps were of one lane. Long trajectories are what this sampler is quickest on.
    flat = [
        {name: torch.from_numpy(column).flatten(0, 1) for name, column in chunk.items()}
        for chunk in work.chunks("vector")
    ]
    source = itertools.cycle([TensorDict(each, [work.STEPS]) for each in flat])
    sampler = PrioritizedSliceSampler(
        stored,
        work.ALPHA,
        work.BETA,
        slice_len=work.WINDOW,
        end_key="terminated",
        truncated_key=None,
    )
    storage = LazyTensorStorage(stored, device=device)
    buffer = ReplayBuffer(storage=storage, sampler=sampler, batch_size=size * work.WINDOW)
    for _ in range(stored // work.STEPS):
        buffer.extend(next(source))

    def insert_and_draw() -> None:
        buffer.extend(next(source))
        assert len(buffer.sample()) == size * work.WINDOW

    return work.rate(insert_and_draw, size, torch.get_device_module(device).synchronize)


def measure(device: str) -> work.Figures:
    counts = sorted({1, torch.get_num_threads()})
    return {"in-process draw": {f"{count} threads": draw_rate(device, count) for count in counts}}


if __name__ == "__main__":
    work.run({"measure": measure})
