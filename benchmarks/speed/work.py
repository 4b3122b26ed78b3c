"""The work that every side does, and how it is timed. It needs only NumPy, which each peer has."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Columns = dict[str, Array]
Figures = dict[str, dict[str, float]]  # by the work, and then by the setting

LENGTH, LANES, WINDOW = 32, 64, 16
STEPS = LENGTH * LANES
ALPHA, BETA = 0.6, 0.4
STORED = {"vector": 1 << 20, "frames": 1 << 17}
BATCH = {"vector": 256, "frames": 32}
SECONDS = 3.0
TRAINING_STEPS = {
    "cartpole": 300_000,
    "own policy": 300_000,
    "cartpole-dqn": 100_000,
    "pendulum-sac": 15_000,
}
FRAMES_VARIABLE = "BENCHMARK_FRAMES"


def chunks(kind: str) -> list[Columns]:
    """A few chunks of [LENGTH, LANES, ...], to be written round and round."""
    random, made = np.random.default_rng(0), []
    frames = np.load(os.environ[FRAMES_VARIABLE]) if kind == "frames" else None
    for number in range(4):

        def floats(*shape: int) -> Array:
            return random.standard_normal((LENGTH, LANES, *shape), np.float32)

        ends = random.random((LENGTH, LANES)) < 1 / 1000
        columns = {"reward": floats(), "terminated": ends, "truncated": np.zeros_like(ends)}
        if frames is None:
            columns |= {"obs": floats(17), "action": floats(6)}
            columns |= {"value": floats(), "next_value": floats()}
        else:
            columns |= {"obs": frames[number], "action": random.integers(6, size=ends.shape)}
        made.append(columns)
    return made


def rate(
    once: Callable[[], object],
    each: int,
    finish: Callable[[], object] = tuple,
    seconds: float = SECONDS,
) -> float:
    """Of `each` units a call, after a warm-up. `finish` waits for what is still on its way."""
    for length in (seconds / 6, seconds):
        started, calls = time.perf_counter(), 0
        while time.perf_counter() - started < length:
            once()
            calls += 1
        finish()
    return calls * each / (time.perf_counter() - started)


@contextmanager
def second_process(*arguments: object) -> Iterator[tuple[str, int]]:
    """Runs this script again as a server, and gives the address that it prints, and its id."""
    command = [sys.executable, sys.argv[0], "serve", *map(str, arguments)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:
        assert server.stdout
        try:
            yield server.stdout.readline().strip(), server.pid
        finally:
            server.kill()


def serve_at(address: str) -> None:
    print(address, flush=True)
    sys.stdin.read()


def run(commands: Mapping[str, Callable[..., object]]) -> None:
    """Calls the one that the command line names, and prints its figures as JSON."""
    print(json.dumps(commands[sys.argv[1]](*sys.argv[2:])))


def call(script: str, *arguments: object, python: Sequence[object] = (sys.executable,)) -> Any:
    """The other end of `run`."""
    command = list(map(str, (*python, Path(__file__).with_name(f"{script}.py"), *arguments)))
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])
