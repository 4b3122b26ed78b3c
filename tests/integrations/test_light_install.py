"""millpond-client, in a new environment that has nothing else."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest
import torch

from millpond import WindowTable
from support import ROOT

ROBOT = """
import importlib.util, sys
import numpy as np
import millpond

assert not any(map(importlib.util.find_spec, ["torch", "numba", "gymnasium"]))
with millpond.Client(sys.argv[1], framework="numpy") as client:
    with client.writer("w") as writer:
        for t in range(5):
            writer.add({"obs": np.float32([t, t]), "terminated": t == 4, "truncated": False})
    assert next(client.sample("w", 3))["obs"].shape == (3, 1, 2)
    weights = next(client.watch(timeout=60)).weights
    client.publish({"doubled": 2 * weights["mean"]}, name="robot")
    for mistake in (lambda: millpond.Server, lambda: millpond.Client(sys.argv[1]).sample("w", 1)):
        try:
            mistake()
        except (ImportError, millpond.ConfigError) as error:
            print(error)
"""


def run(*command, **options):
    variables = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    return subprocess.run(command, env=variables, check=True, **options)


def from_a_wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, ROOT / "client")
    return next(folder.glob("*.whl"))


def from_git(folder):
    repository = folder / "repository"
    for name in ("client", "core", "millpond"):
        shutil.copytree(ROOT / name, repository / name, ignore=lambda *_: ["__pycache__"])
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add the sources"]):
        run("git", *identity, *command, cwd=repository)
    return f"git+{repository.as_uri()}#subdirectory=client"


@pytest.mark.parametrize("source", [from_a_wheel, from_git])
def test_a_robot_writes_steps_and_gets_a_torch_learners_weights(source, serve, tmp_path):
    environment = tmp_path / "environment"
    run(sys.executable, "-m", "venv", environment)
    run(environment / "bin/pip", "install", "-q", "-c", ROOT / "constraints.txt", source(tmp_path))
    size = sum(path.lstat().st_size for path in environment.rglob("*"))
    print(f"The environment takes {size / 1e6:.0f} MB.")
    assert size < 150e6

    client = serve(WindowTable("w", 100, min_size=5, device="cpu"))
    command = [environment / "bin/python", "-I", "-c", ROBOT, client.server.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as robot:
        seen = next(client.sample("w", 500, timeout=60))["obs"].unique()
        client.publish({"mean": seen.mean()})
        output = robot.communicate()[0]
    assert robot.returncode == 0
    assert next(client.watch("robot")).weights == {"doubled": torch.tensor(4.0)}
    assert "Server is not part of millpond-client" in output
    assert 'make the Client with framework="numpy"' in output


def test_it_has_the_version_and_the_floors_of_the_full_install():
    full, light = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "client")
    )
    assert (light["version"], light["requires-python"]) == (
        full["version"],
        full["requires-python"],
    )
    assert set(light["dependencies"]) < set(full["dependencies"])
