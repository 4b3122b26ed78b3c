"""What many tests need."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from millpond_actor.adapters.library import HEADER
from millpond_core.wire import codec
from millpond_learner.settings import PathParameters
from millpond_replay.tables.table import lend

PATHS = PathParameters(gamma=0.99, lam=0.95, length=32)
ROOT = Path(__file__).parent.parent
PLUGIN = str(ROOT / "tests/plugins/odd_things.py")
WALKERS = str(ROOT / "tests/plugins/walkers.py")
DART = str(ROOT / "tests/plugins/dart.py")
DARTS = {
    "run": {"steps": 8192},
    "env": {"id": "Dart", "lanes": 16, "log_info": ["success"]},
    "policy": {"hidden": [16], "normalize_reward": True},
    "learners": {"main": {"batch_size": 512, "minibatch_size": 128, "learning_rate": 0.01}},
}
GALLERY = ROOT / "examples/gallery"
# A run this long would compile, which the tests that merely stop it need not wait for.
EAGER = {"actor.compile": False, "learners.main.compile": False}
ENDLESS = ("--steps=1e9", *(f"--set={key}=false" for key in EAGER))
PRETEND_GPU = "pretend_cuda" in sys.modules
TORCH_DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
# For tables. The last keeps rows as on a GPU, but in the host's memory.
DEVICES = [*TORCH_DEVICES, pytest.param("cpu", id="as on a GPU", marks=pytest.mark.gpu_rows)]
WEIGHTS = {"w": torch.zeros(1)}


def store_of(table):
    """The inside of a table that no server has, for tests of the `Store` interface."""
    with lend(table) as store:
        return store


def encoded(chunk, compress="auto"):
    """A chunk's envelope, and its payload as bytes."""
    envelope, payload = codec.encode_chunk(chunk, compress)
    return envelope, bytes(payload.copy())


def chunk(length, lanes=1, start=0, values=True, **fields):
    """Steps with reward 1 and no ends, whose `id` counts from `start` in time-major order."""
    shape = (length, lanes)
    columns = {
        "id": np.arange(start, start + length * lanes).reshape(shape),
        "reward": np.ones(shape, np.float32),
        "terminated": np.zeros(shape, bool),
        "truncated": np.zeros(shape, bool),
    }
    if values:
        columns |= {name: np.zeros(shape, np.float32) for name in ("value", "next_value")}
    return columns | fields


def lane(*values):
    """One lane's steps as [T, 1]."""
    return np.array(values)[:, None]


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def table_status(client, name="paths"):
    return client.status()["tables"][name]


def lines_of(folder):
    """The whole lines of a run's metrics."""
    path = folder / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def scalars_of(folder):
    """The steps and values of each tag in a folder of logs, as TensorBoard reads them."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logs = EventAccumulator(str(folder)).Reload()
    return {tag: [(s.step, s.value) for s in logs.Scalars(tag)] for tag in logs.Tags()["scalars"]}


def holds(folder, secret):
    return any(secret in file.read_bytes() for file in folder.rglob("*") if file.is_file())


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as page:
        return page.read().decode()


def scrape(address):
    families = text_string_to_metric_families(fetch(f"http://{address}/metrics"))
    return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}


def start_command(*arguments, variables=None, prefix=(), **options):
    clean = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("MILLPOND_") or name == "MILLPOND_SHARED_MEMORY"
    }
    return subprocess.Popen(
        [*prefix, sys.executable, "-m", "millpond", *map(str, arguments)],
        env=clean | (variables or {}),
        text=True,
        **{"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | options,
    )


def run_command(*arguments, **options):
    """The exit code and the output."""
    with start_command(*arguments, **options) as process:
        try:
            output = process.communicate(timeout=150)[0]
        finally:
            process.kill()
    return process.returncode, output


def logged(process, pattern):
    """The first group of `pattern`, in the next line of the process's output that has it."""
    return next(found[1] for line in process.stdout if (found := re.search(pattern, line)))


def compiled(source, folder, *flags):
    """Builds a shared library as the manual says. Skips the test if there is no compiler."""
    library = folder / f"{source.stem}{len(list(folder.glob('*.so')))}.so"
    compiler = "c++" if source.suffix == ".cpp" else "cc"
    if shutil.which(compiler) is None:
        pytest.skip(f"needs the compiler `{compiler}`, which is not on the PATH")
    options = ["-O1", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", f"-I{HEADER.parent}"]
    subprocess.run([compiler, *options, *flags, source, "-o", library, "-lm"], check=True)
    return library


def make_certificate(folder, names="DNS:localhost,IP:127.0.0.1"):
    """Makes a self-signed certificate by the manual's command, and returns its path and the key's.

    Skips the test if there is no `openssl`.
    """
    if shutil.which("openssl") is None:
        pytest.skip("needs `openssl`, which is not on the PATH")
    folder.mkdir(exist_ok=True)
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -days 365 -subj /CN=millpond "
        f"-addext subjectAltName={names} -keyout key.pem -out cert.pem"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "cert.pem", folder / "key.pem"
