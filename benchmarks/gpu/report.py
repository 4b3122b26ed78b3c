"""Runs all that needs a GPU, within ten minutes and with no network, and writes one report.

Each part is a process of its own, so that one which fails or hangs costs only its own result.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parents[2]
SPEED = "benchmarks/speed"
RATES = "benchmarks/gpu/rates.py"
SHORT_RUNS = "tests/gpu/test_short_runs.py"
PYTEST = ["-m", "pytest", "-q", "-m", "cuda", "-rs", "-p", "no:cacheprovider"]
TOTAL_SECONDS = 570
STOP_SECONDS = 15
CNN_SECONDS = 60
REPORTED_LINES = 60


class Part(NamedTuple):
    """A Python command. It is stopped after `seconds`, and fails then unless it `is_endless`."""

    title: str
    arguments: list[str]
    seconds: float
    is_endless: bool = False


class Result(NamedTuple):
    passed: bool
    verdict: str
    output: str


def parts(run_folder: str) -> list[Part]:
    """Returns the parts in order of importance, since the last may find no time left."""
    ours = f"{SPEED}/with_millpond.py"
    cnn = ["-m", "millpond", "train", "pong", "--env=Catch", "--plugin=benchmarks/gpu/catch.py"]
    cnn += ["--set=env.backend=gymnasium", "--set=actor.workers=1", "--set=actor.device=cuda"]
    listed = [
        Part("CUDA tests", [*PYTEST, "--ignore", SHORT_RUNS], 220),
        Part("DQN on frames through a server", [RATES, "dqn"], 90),
        Part("PPO on a tensor simulator, beside rsl_rl", [RATES, "points"], 90),
        Part("pong, beside its simulator alone", [RATES, "pong"], 90),
        Part("A short run of each algorithm", [*PYTEST, SHORT_RUNS], 240),
        Part("A minute of a CNN", [*cnn, "--out", run_folder], CNN_SECONDS, is_endless=True),
        Part("In-process draws, in windows/s", [ours, "in-process", "cuda"], 60),
        Part("Path inserts, in steps/s", [ours, "paths", "cuda"], 60),
        Part("Window inserts and samples, a second", [ours, "windows", "vector", "cuda"], 60),
    ]
    if find_spec("envpool"):
        frames = [f"{SPEED}/scaling.py", "--device=cuda", "--only-copies"]
        listed.append(Part("Draws of Atari frames beside plain copies", frames, 90))
    return listed


def run(part: Part, seconds: float) -> Result:
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        command = [sys.executable, *part.arguments]
        started = time.monotonic()
        process = subprocess.Popen(
            command, cwd=ROOT, stdout=output, stderr=output, start_new_session=True
        )
        try:
            code = process.wait(seconds)
        except subprocess.TimeoutExpired:
            code = None
        finally:
            stop(process)
        output.seek(0)
        tail = "".join(output.readlines()[-REPORTED_LINES:])
    elapsed = f"{time.monotonic() - started:.0f} s"
    if code == 0 or (code is None and part.is_endless):
        return Result(True, f"Passed in {elapsed}.", tail)
    ending = "ran out of time" if code is None else f"exited with {code}"
    return Result(False, f"**Failed:** it {ending} after {elapsed}.", tail)


def stop(process: subprocess.Popen[bytes]) -> None:
    """Asks a process to stop, and kills its group if that is not enough."""
    if process.poll() is None:
        process.terminate()
        try:
            process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def with_training_figures(result: Result, run_folder: Path) -> Result:
    summary = run_folder / "summary.json"
    if not summary.exists():
        return Result(False, "**Failed:** it made no update.", result.output)
    figures = json.loads(summary.read_text())
    return result._replace(
        verdict=f"{result.verdict} It trained on {figures['env_steps']:,} steps at "
        f"{figures['steps_per_second']:,.0f} a second, to a return of "
        f"{figures['mean_return']:.2f}. Random play has -0.7, and perfect play 1."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, help="the Markdown file to write")
    report = parser.parse_args().report
    deadline = time.monotonic() + TOTAL_SECONDS
    if not torch.cuda.is_available():
        sys.exit(f"the torch of {sys.executable} sees no GPU: set PYTHON to one that has CUDA")
    text = (
        f"# Millpond on {torch.cuda.get_device_name()}\n\n"
        f"The machine has {torch.cuda.device_count()} GPUs and {os.cpu_count()} cores, "
        f"with torch {torch.__version__} and Python {sys.version.split()[0]}.\n"
    )
    failed = []
    with tempfile.TemporaryDirectory() as run_folder:
        for part in parts(run_folder):
            result = Result(False, "**Not run:** no time was left.", "")
            if (left := deadline - time.monotonic()) > 0:
                result = run(part, min(part.seconds, left))
            if part.is_endless and result.passed:
                result = with_training_figures(result, Path(run_folder))
            failed += [] if result.passed else [part.title]
            print(f"{part.title}: {result.verdict}", flush=True)
            text += f"\n## {part.title}\n\n{result.verdict}\n\n```\n{result.output}```\n"
            report.write_text(text)
    print(f"The report is {report}.")
    sys.exit(f"failed: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
