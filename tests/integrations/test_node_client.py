"""The Node.js client in examples/node, which knows only replay.proto, against a real server."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from millpond import Client, PathTable, Server, WindowTable
from support import eventually

ROOT = Path(__file__).parents[2]
TOKEN = "a-token-for-the-node-client"


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """A copy of the example with its packages installed, and the .proto where it expects it."""
    root = tmp_path_factory.mktemp("node")
    shutil.copytree(ROOT / "proto", root / "proto")
    folder = root / "examples/node"
    shutil.copytree(ROOT / "examples/node", folder, ignore=shutil.ignore_patterns("node_modules"))
    install = ["npm", "install", "--no-audit", "--no-fund", "--ignore-scripts"]
    subprocess.run(install, cwd=folder, check=True, timeout=300)
    return folder


@pytest.fixture
def server():
    tables = [
        PathTable("paths", capacity=100, gamma=0.5, device="cpu"),
        WindowTable("windows", capacity=100, window=2, alpha=1.0, seed=0, device="cpu"),
    ]
    with Server(tables, address="127.0.0.1:0", token=TOKEN) as server:
        yield server


def node(folder, *arguments, token=TOKEN):
    return subprocess.run(
        ["node", *arguments],
        cwd=folder,
        env=os.environ | {"MILLPOND_TOKEN": token},
        capture_output=True,
        text=True,
        timeout=60,
    )


def printed(done):
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_it_samples_what_it_wrote_and_loses_nothing(example, server):
    # At gamma = 0.5, the rewards 1, 2, 4 have the returns 3, 4, 4, and 8, 0, 4 have 9, 2, 4.
    assert printed(node(example, "main.js", server.address)) == [
        {"table": "paths", "obs": [10, 11], "returns": [3, 4]},
        {"table": "paths", "obs": [12, 20, 21, 22], "returns": [4, 9, 2, 4]},
        {"table": "windows", "obs": [11, 12] * 3, "priority": [5] * 3},
    ]
    tables = server.status()["tables"]
    paths, windows = tables["paths"], tables["windows"]
    assert (paths["inserted_steps"], paths["sampled_steps"]) == (6, 6)
    assert paths["ready_steps"] == paths["prefetched_steps"] == 0
    assert not any(paths["dropped_steps"].values())
    assert (windows["inserted_steps"], windows["sampled_steps"]) == (6, (256 + 3) * 2)
    assert (windows["priority_updates"], windows["stale_updates"]) == (256, 0)


def test_payloads_of_several_pieces_go_both_ways(example, server):
    script = """
        import { Client } from "./client.js";
        const step = (dtype, values) => ({ dtype, shape: [2, 1], values });
        const values = Int32Array.from({ length: 600_000 }, (_, index) => index);
        const chunk = {
          "obs.image": { dtype: "int32", shape: [2, 1, 300_000], values },
          reward: step("float32", [1, 1]),
          terminated: step("bool", [0, 1]),
          truncated: step("bool", [0, 0]),
        };
        const client = new Client(process.argv[1], process.env.MILLPOND_TOKEN);
        await client.write(["paths"], [chunk, chunk]);
        const paths = client.sampler("paths", 2);
        const back = (await paths.next()).fields["obs.image"];
        console.log(JSON.stringify([back.shape, back.values.every((v, index) => v === index)]));
        await paths.close();
        client.close();
    """
    done = node(example, "--input-type=module", "--eval", script, server.address)
    assert printed(done) == [[[2, 300_000], True]]
    with Client(server.address, token=TOKEN, framework="numpy") as client:
        left = next(client.sample("paths", 2, timeout=10))
    np.testing.assert_array_equal(left["obs"]["image"], np.arange(600_000).reshape(2, -1))


def test_a_sampler_waits_for_steps_and_ends_with_the_run(example, server):
    script = """
        import { Client } from "./client.js";
        const client = new Client(process.argv[1], process.env.MILLPOND_TOKEN);
        const paths = client.sampler("paths", 2);
        for (let batch; (batch = await paths.next()); ) {
          console.log(JSON.stringify([...batch.fields.reward.values]));
        }
        await paths.close();
        client.close();
    """
    ends = np.ones((5, 1), bool)
    with ThreadPoolExecutor() as pool, Client(server.address, token=TOKEN) as client:
        done = pool.submit(node, example, "--input-type=module", "--eval", script, server.address)
        eventually(lambda: server.status()["tables"]["paths"]["samplers"] == 1)
        with client.writer(["paths"]) as writer:
            writer.write({"reward": np.arange(5)[:, None], "terminated": ends, "truncated": ~ends})
        client.finish()
        assert printed(done.result()) == [[0, 1], [2, 3]]
    paths = server.status()["tables"]["paths"]
    assert (paths["sampled_steps"], paths["ready_steps"]) == (4, 1)


def test_a_wrong_token_is_refused(example, server):
    done = node(example, "main.js", server.address, token="another-token")
    assert done.returncode == 1
    assert "UNAUTHENTICATED" in done.stderr
    assert server.status()["tables"]["paths"]["inserted_steps"] == 0
