"""What a step costs each service, and so how many of each a million steps a second take."""

import math
import tempfile
import time
from contextlib import ExitStack

import numpy as np
from runs import address_of, cpu_seconds, service

import millpond

STEPS_A_SECOND = 1_000_000
USABLE_SHARE_OF_A_CORE = 0.7
LEAST_SECONDS = 15
CASES = {"vectors": ["cartpole"], "frames": ["pong", "--set=learners.main.threads=1"]}


def seconds_a_step(config: list[str]) -> dict[str, float]:
    with ExitStack() as stack:
        out = stack.enter_context(tempfile.TemporaryDirectory())
        server = stack.enter_context(service("replay-server", *config, "--listen=127.0.0.1:0"))
        joining = f"--server={(address := address_of(server))}"
        learner = "learner", *config, "--steps=1e9", f"--out={out}", joining
        processes = {
            "actors": stack.enter_context(service("actor", joining)),
            "shards": server,
            "ranks": stack.enter_context(service(*learner)),
        }
        client = stack.enter_context(millpond.Client(address, framework="numpy"))
        readings: list[list[float]] = []
        started = math.inf
        # Each reading comes just after a publish, so that whole updates are counted.
        for version, _ in client.watch():
            if version > 2:
                (table,) = client.status()["tables"].values()
                used = [cpu_seconds(each.pid) for each in processes.values()]
                readings.append([table["sampled_steps"], *used])
                started = min(started, time.monotonic())
                time.sleep(1)
            if len(readings) > 2 and time.monotonic() > started + LEAST_SECONDS:
                break
    steps, *seconds = np.subtract(readings[-1], readings[0])
    return {name: each / steps for name, each in zip(processes, seconds, strict=True)}


def main() -> None:
    for case, config in CASES.items():
        for name, seconds in seconds_a_step(config).items():
            needed = math.ceil(STEPS_A_SECOND * seconds / USABLE_SHARE_OF_A_CORE)
            print(f"{case}: {seconds * 1e6:,.1f} µs a step, so {needed:,} {name}", flush=True)


if __name__ == "__main__":
    main()
