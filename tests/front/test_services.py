"""The services as separate commands, and the examples."""

import json
import re
import subprocess
import sys

import pytest

import millpond
from support import ENDLESS, ROOT, eventually, holds, logged, run_command, scrape

ENV_PLUGIN = ("--plugin", ROOT / "examples/own_env.py")


def test_services_started_by_hand_train_with_a_token_and_show_metrics(tmp_path, launch):
    secret, watch = {"MILLPOND_TOKEN": "sesame"}, "--metrics=127.0.0.1:0"
    server = launch(
        "replay-server", "cartpole", "--listen=127.0.0.1:0", "--out", tmp_path, variables=secret
    )
    address = logged(server, r"listening on (\S+)")
    joining = secret | {"MILLPOND_SERVER": address}
    actors = [
        launch("actor", "--lanes=32", watch, *ENV_PLUGIN, variables=joining) for _ in range(2)
    ]
    learner = launch(
        *("learner", "cartpole", "--env=Corridor", *ENDLESS, "--out", tmp_path, watch),
        variables=joining,
    )
    code, output = run_command("actor", variables=joining)
    assert code == 2
    assert re.search('unknown environment "Corridor".*--plugin', output)

    pages = [logged(each, r"http://(\S+)/metrics") for each in (learner, *actors)]
    seeds = [int(logged(actor, r"32 lanes of Corridor, seeded from (\d+)")) for actor in actors]
    assert abs(seeds[0] - seeds[1]) >= 32
    with millpond.Client(address, token="sesame") as client:
        eventually(lambda: (client.status()["mean_return"] or 0) > 0.9)
        assert scrape(pages[0])["millpond_learner_steps_total",] >= 2048
        for page in pages[1:]:
            eventually(lambda page=page: scrape(page)["millpond_actor_steps_total",] > 0)
        assert json.loads(run_command("status", "--json", variables=joining)[1])["actors"] == 2
        assert "actors: 2 connected" in run_command("status", variables=joining)[1]
        code, output = run_command("status", "--server", address)
        assert (code, "token" in output) == (2, True)
        client.finish()

    assert [each.wait(60) for each in (learner, *actors)] == [0, 0, 0]
    server.terminate()
    assert server.wait(60) == 0
    table = json.loads((tmp_path / "replay-server.json").read_text())["tables"]["paths"]
    assert (
        table["sampled_steps"] == json.loads((tmp_path / "summary.json").read_text())["env_steps"]
    )
    assert not holds(tmp_path, b"sesame")


@pytest.mark.learning
def test_the_own_loop_example_learns():
    command = [sys.executable, ROOT / "examples/own_loop.py", "--target=60"]
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    assert float(done.stdout.split()[-1]) >= 60
    assert done.stderr == ""


@pytest.mark.learning
@pytest.mark.parametrize(
    ("config", "plugins"),
    [
        (ROOT / "examples/own_policy.toml", [ROOT / "examples/own_policy.py"]),
        ("cartpole-reinforce", []),
        ("cartpole-impala", []),
    ],
    ids=["own policy", "reinforce", "impala"],
)
def test_learns_cartpole(config, plugins, tmp_path):
    summary = millpond.train(config, until_return=100, plugins=plugins, out=tmp_path)
    assert (summary["stopped_by"], summary["dropped_steps"]["stale"]) == ("until_return", 0)


def test_a_learner_started_by_hand_gives_numpy_no_threads_to_spin(tmp_path):
    plugin = tmp_path / "counts_threads.py"
    plugin.write_text(
        "import os, numpy\n"
        "numpy.ones((512, 512)) @ numpy.ones((512, 512))\n"
        "os._exit(100 + len(os.listdir('/proc/self/task')))\n"
    )
    assert run_command("learner", "cartpole", "--plugin", plugin, cwd=tmp_path) == (101, "")
