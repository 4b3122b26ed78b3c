"""The Compose files, on a real Docker engine."""

import json
import os
import re
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack
from ipaddress import ip_network
from urllib.parse import urlencode

import numpy as np
import pytest

import millpond
from deployment import dashboard_queries, flag_variables, output_of
from support import ROOT, eventually, fetch, make_certificate

pytestmark = pytest.mark.timeout(1800)  # the first one builds the image


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def soon(condition):
    return eventually(lambda: condition() or time.sleep(0.5), seconds=240)


class Project:
    """One machine's `docker compose`. Its variables are named without MILLPOND_."""

    def __init__(self, name, *overrides, **variables):
        self.command = ["docker", "compose", "--env-file", os.devnull, "-p", name]
        for file in ("docker-compose.yml", *(f"deploy/compose.{each}.yml" for each in overrides)):
            self.command += ["-f", ROOT / file]
        self.variables = {k: v for k, v in os.environ.items() if not k.startswith("MILLPOND_")}
        self.variables |= {f"MILLPOND_{k.upper()}": str(v) for k, v in variables.items()}

    def __call__(self, *arguments):
        return output_of(*self.command, *arguments, env=self.variables)

    def refusal(self, *arguments):
        command = [*self.command, *arguments]
        done = subprocess.run(command, env=self.variables, capture_output=True, text=True)
        assert done.returncode != 0
        return done.stdout + done.stderr

    def services(self):
        return json.loads(self("config", "--format=json"))["services"]

    def containers(self, *services):
        ids = self("ps", "--all", "--quiet", *services).split()
        return json.loads(output_of("docker", "inspect", *ids)) if ids else []

    def exits(self, *services):
        states = [each["State"] for each in self.containers(*services)]
        return [each["ExitCode"] if each["Status"] == "exited" else None for each in states]

    def status(self):
        return json.loads(self("exec", "-T", "replay-server", "millpond", "status", "--json"))

    def stepping(self):
        return {name for name, actor in self.status()["fleet"].items() if actor["steps"]}

    def crash(self, service):
        """Kills the service inside its container. `docker kill` would count as a wanted stop."""
        (container,) = self.containers(service)
        kill = "kill -9 $(grep -lx millpond /proc/[0-9]*/comm | cut -d/ -f3)"
        subprocess.run(["docker", "exec", container["Id"], "sh", "-c", kill])
        soon(lambda: self.containers(service)[0]["RestartCount"] > container["RestartCount"])

    def query(self, expression):
        port = self.variables["MILLPOND_PROMETHEUS_PORT"]
        page = fetch(f"http://127.0.0.1:{port}/api/v1/query?{urlencode({'query': expression})}")
        return [(e["metric"], float(e["value"][1])) for e in json.loads(page)["data"]["result"]]


@pytest.fixture
def files(tmp_path):
    folder = tmp_path / "files"
    shutil.copytree(ROOT / "tests/plugins", folder)
    folder.chmod(0o755)
    return folder


@pytest.fixture
def project(files):
    """Makes projects, and takes them down. pytest shows their logs if the test fails."""
    made = []

    def make(*overrides, **variables):
        ours = {"image": "millpond:test", "files": files}
        ours |= {"port": free_port(), "prometheus_port": free_port()}
        made.append(
            Project(f"millpond-test-{os.getpid()}-{len(made)}", *overrides, **ours | variables)
        )
        return made[-1]

    yield make
    with ExitStack() as stack:
        for each in made:
            stack.callback(each, "down", "--volumes", "--timeout=5")
            print(each("logs", "--tail=30"))


def test_a_run_of_a_users_plugin_is_scaled_watched_crashed_and_finished(project, files, tmp_path):
    compose = project(config="slow_choice.toml", plugin="slow_choice.py", run="mine")
    subprocess.run(["docker", "image", "rm", "--no-prune", "millpond:test"], capture_output=True)
    compose("up", "--wait", "--scale", "actor=2")  # it builds the image unasked
    assert {each["State"]["Health"]["Status"] for each in compose.containers()} == {"healthy"}
    assert (
        len({each["Image"] for each in compose.containers("replay-server", "learner", "actor")})
        == 1
    )
    assert compose("exec", "-T", "learner", "id", "-u") == "1000\n"
    (learner,) = compose.containers("learner")
    published = f"127.0.0.1:{compose.variables['MILLPOND_PORT']}"
    with pytest.raises(millpond.ConfigError, match="refused the token"):
        millpond.Client(published)
    token = compose("exec", "-T", "replay-server", "cat", "/sockets/token")
    with millpond.Client(published, token=token) as client:
        assert "paths" in client.status()["tables"]

    def targets():
        found = compose.query('up{job="actor"}')
        return {labels["instance"] for labels, _ in found} if all(up for _, up in found) else None

    for count in (2, 4, 1):
        compose("up", "--detach", "--scale", f"actor={count}")
        soon(lambda count=count: len(compose.stepping()) == count)
        networks = [each["NetworkSettings"]["Networks"] for each in compose.containers("actor")]
        pages = {f"{network['IPAddress']}:9420" for each in networks for network in each.values()}
        soon(lambda pages=pages: targets() == pages)
        assert len(pages) == count
        if count == 4:
            seeds = sorted(map(int, re.findall(r"seeded from (\d+)", compose("logs", "actor"))))
            assert (len(seeds), np.diff(seeds).min() >= 1024) == (4, True)
    assert compose.containers("learner")[0]["State"]["StartedAt"] == learner["State"]["StartedAt"]

    soon(lambda: any(fill > 0 for _, fill in compose.query("millpond_table_fill_ratio")))
    soon(lambda: any(rate > 0 for _, rate in compose.query("millpond:sample_rate")))
    assert [query for query in dashboard_queries() if not compose.query(query)] == []
    soon(lambda: compose.status()["tables"]["paths"]["bottleneck"] == "actors")
    status = compose.status()
    assert {actor["shared_memory"] for actor in status["fleet"].values()} == {True}
    assert status["tables"]["paths"]["shared_memory_samplers"] == 1

    for service in ("actor", "learner", "replay-server"):
        compose.crash(service)
        soon(
            lambda: compose.containers("replay-server")[0]["State"]["Health"]["Status"] == "healthy"
        )
        version = compose.status()["policy_versions"].get("main", 0)
        soon(lambda v=version: compose.status()["policy_versions"].get("main", 0) > v + 3)
    assert "resuming after" in compose("logs", "learner")

    (files / "gate").touch()
    soon(lambda: compose.exits("learner", "actor") == [0, 0])
    compose("cp", "learner:/runs/mine", tmp_path / "mine")
    summary = json.loads((tmp_path / "mine/summary.json").read_text())
    assert summary["stopped_by"] == "until_return"
    played = compose(
        "run", "--rm", "--no-deps", "-T", "learner", "evaluate", "/runs/mine", "--json"
    )
    assert json.loads(played)["mean_return"] == 1
    assert compose.exits("learner", "actor") == [0, 0]

    compose("up", "--detach")
    soon(lambda: compose.exits("learner", "actor") == [0, 0])
    assert "finished already" in compose("logs", "learner")


def test_a_wrong_config_is_given_up(project):
    compose = project(set="learners.main.epoch=3")
    compose("up", "--build", "--detach", "learner")
    soon(lambda: compose.exits("learner") == [2])
    assert compose.containers("learner")[0]["RestartCount"] == 5
    assert 'did you mean "epochs"' in compose("logs", "learner")


def test_a_head_a_learner_and_actors_as_three_projects_learn_cartpole(project, files, tmp_path):
    """Each project has a network of its own, so they meet only at the head's published port."""
    bridge = json.loads(output_of("docker", "network", "inspect", "bridge"))
    addresses = bridge[0]["IPAM"]["Config"][0]  # an engine's first start lists no gateway
    host = addresses.get("Gateway") or str(ip_network(addresses["Subnet"])[1])
    certificate, key = make_certificate(tmp_path / "tls", f"DNS:replay-server,IP:{host}")
    key.chmod(0o644)
    shared = {"token": "sesame", "tls_ca": certificate, "until_return": 475}
    # At full speed the whole run can fall between two scrapes.
    shutil.copy(ROOT / "benchmarks/slow_simulator.py", files)
    shared |= {"plugin": "slow_simulator.py", "env": "SlowCartPole"}
    head = project("head", **shared, bind=host, tls_cert=certificate, tls_key=key)
    shared["server"] = f"{host}:{head.variables['MILLPOND_PORT']}"
    shared["tls_key"] = tmp_path / "absent.pem"  # The head's .env is copied, but not its key.
    learner, actors = project("learner", **shared), project("actors", **shared)

    head("up", "--build", "--wait", "replay-server", "prometheus")
    assert "refused the token" in actors.refusal("run", "--rm", "-eMILLPOND_TOKEN=barley", "actor")
    soon(lambda: head.query('up{job="replay-server"} == 1'))
    actors("up", "--detach", "--scale", "actor=2")
    learner("up", "--detach")
    soon(lambda: learner.exits() == [0] and actors.exits() == [0, 0])
    assert len(head.query("max_over_time(millpond_fleet_steps_total[10m]) > 0")) == 2
    learner("cp", "learner:/runs/cartpole", tmp_path / "run")
    assert json.loads((tmp_path / "run/summary.json").read_text())["mean_return"] >= 475
    assert millpond.load_policy(tmp_path / "run").action_space.n == 2
    assert not any("sesame" in each("logs") for each in (head, learner, actors))


def test_two_ranks_learn_cartpole_through_two_shards(project, files, tmp_path):
    shutil.copy(ROOT / "benchmarks/slow_simulator.py", files)
    run = {"plugin": "slow_simulator.py", "env": "SlowCartPole", "until_return": 475}
    compose = project("ranks", "shards", **run, second_port=free_port())
    compose("build")
    compose("up", "--wait", "--scale", "actor=2")
    soon(lambda: [actors for _, actors in compose.query("millpond_connected_actors")] == [1, 1])
    (connected,) = (
        query for query in dashboard_queries() if query.endswith("(millpond_connected_actors)")
    )
    assert [actors for _, actors in compose.query(connected)] == [2]
    soon(lambda: compose.exits("learner", "actor") == [0, 0, 0])
    assert "training as rank 1 of 2" in compose("logs", "learner")
    compose("cp", "learner:/runs/cartpole", tmp_path / "run")
    assert json.loads((tmp_path / "run/summary.json").read_text())["mean_return"] >= 475


def test_nothing_is_published_beyond_loopback_and_every_variable_is_a_flags():
    compose = Project("unused")
    assert "grafana" not in compose.services()
    compose.command.append("--profile=grafana")
    services = compose.services()
    ports = [port for each in services.values() for port in each.get("ports", [])]
    assert [port["host_ip"] for port in ports] == ["127.0.0.1"] * 3
    for name in ("replay-server", "learner", "actor"):
        assert set(services[name]["environment"]) <= flag_variables()


def test_only_the_examples_are_mounted_and_only_the_server_gets_the_key(project):
    compose = project(files="", tls_key=ROOT / "README.md")
    compose("build")

    def printed(service, *command):
        return compose(
            "run", "--rm", "--no-deps", "-T", f"--entrypoint={command[0]}", service, *command[1:]
        )

    assert printed("actor", "ls", "-A", ".", "examples/own_env.py").split() == [
        *("examples/own_env.py", ".:", "examples")
    ]
    for service in ("replay-server", "learner", "actor"):
        has_key = "tls-key" in printed(service, "ls", "/run/secrets")
        assert has_key == (service == "replay-server")


def test_a_head_needs_a_token_and_is_never_insecure():
    for variables in ({}, {"token": ""}):
        assert "needs a token" in Project("unused", "head", insecure=1, **variables).refusal("up")
    server = Project("unused", "head", token="sesame", insecure=1).services()["replay-server"]
    assert "MILLPOND_INSECURE" not in server["environment"]
    assert [port["host_ip"] for port in server["ports"]] == ["0.0.0.0"]


@pytest.mark.parametrize("role", ["actors", "learner"])
def test_a_further_machine_needs_the_heads_address(role):
    assert "give the head's address" in Project("unused", role).refusal("up")


@pytest.mark.parametrize("others", [[], ["head"], ["learner"]], ids=str)
def test_the_gpu_file_gives_every_service_the_gpu_and_cuda_torch(others):
    services = Project("unused", *others, "gpu", token="sesame", server="head").services()
    on_gpu = {name for name, each in services.items() if "nvidia" in str(each.get("deploy"))}
    assert on_gpu == {"replay-server", "learner", "actor"} & services.keys()
    for name in on_gpu:
        assert services[name]["environment"]["MILLPOND_SOCKET_FOLDER"] == "/sockets"
        assert "sockets" in {each["source"] for each in services[name]["volumes"]}
    assert services["learner"]["image"] == services["replay-server"]["image"] == "millpond:cuda"
    assert services["replay-server"]["build"]["args"]["TORCH_INDEX"] == "https://pypi.org/simple"
