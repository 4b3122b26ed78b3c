"""The Kubernetes manifests, in a new namespace of the cluster that `kubectl` points at."""

import json
import os
import re
import secrets
import shlex
import shutil
import subprocess
import time

import pytest
import yaml

from deployment import DEPLOY, output_of
from support import ROOT, eventually, make_certificate

pytestmark = pytest.mark.timeout(1800)  # the first one builds the image

LEARNERS = "--selector=app.kubernetes.io/component=learner"


def soon(condition):
    return eventually(lambda: condition() or time.sleep(2), seconds=600)


@pytest.fixture(scope="module")
def image():
    if pushed := os.environ.get("TEST_IMAGE"):
        return pushed
    load = shlex.split(os.environ.get("LOAD_IMAGE", "load-image"))
    if not shutil.which(load[0]):
        pytest.fail("the cluster needs the image: set TEST_IMAGE or LOAD_IMAGE", pytrace=False)
    output_of("docker", "build", "-f", DEPLOY / "Dockerfile", "-t", "millpond:cluster-test", ROOT)
    output_of(*load, "millpond:cluster-test")
    return "millpond:cluster-test"


class Namespace:
    def __init__(self):
        self.name = f"millpond-test-{secrets.token_hex(3)}"
        self.command = ["kubectl", "--namespace", self.name]

    def __call__(self, *arguments):
        return output_of(*self.command, *arguments)

    def attempt(self, *arguments):
        """Gives what the command prints, which is nothing while its pod is being replaced."""
        return subprocess.run([*self.command, *arguments], capture_output=True, text=True).stdout

    def status(self):
        assert not self.is_done(), "the run ended before it had met every failure"
        printed = self.attempt("exec", "millpond-server-0", "--", "millpond", "status", "--json")
        return json.loads(printed) if printed else {"fleet": {}, "policy_versions": {}}

    def stepping(self):
        return sum(actor["steps"] > 0 for actor in self.status()["fleet"].values())

    def wait_for_updates(self):
        def version():
            return self.status()["policy_versions"].get("main")

        first = soon(version)
        soon(lambda: (version() or 0) > first + 1)

    def is_done(self):
        job = json.loads(self("get", "job/millpond-learner", "--output=json"))
        conditions = {each["type"] for each in job["status"].get("conditions", [])}
        assert "Failed" not in conditions
        return "Complete" in conditions

    def logs(self, *selection):
        return self.attempt("logs", "--tail=-1", "--prefix", "--max-log-requests=50", *selection)


@pytest.fixture
def kubectl():
    namespace = Namespace()
    namespace("create", "namespace", namespace.name)
    yield namespace
    print(
        namespace("get", "pods"), namespace.logs("--selector=app.kubernetes.io/name", "--tail=20")
    )
    namespace("delete", "namespace", namespace.name)


def write_overlay(folder, image, components):
    """As the manual has users write one, with a slow simulator and requests for a small node."""
    shutil.copy(ROOT / "benchmarks/slow_simulator.py", folder)
    container = {
        "name": "millpond",
        "image": image,
        "resources": {"requests": {"cpu": "50m", "memory": "256Mi"}},
        "volumeMounts": [{"name": "plugin", "mountPath": "/plugin"}],
    }
    pod = {"containers": [container], "volumes": [{"name": "plugin", "configMap": {"name": "own"}}]}
    patch = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "any"}}
    patch["spec"] = {"template": {"spec": pod}}
    common = ["MILLPOND_PLUGIN=/plugin/slow_simulator.py", "MILLPOND_TLS_NAME=millpond-server"]
    run = ["MILLPOND_ENV=SlowCartPole", "MILLPOND_UNTIL_RETURN=475", "MILLPOND_STEPS=2000000"]
    run.append("MILLPOND_SET=env.lanes=16")

    def relative(name):
        return os.path.relpath(DEPLOY / "kubernetes" / name, folder)

    overlay = {
        "resources": [relative("base")],
        "components": [*map(relative, components)],
        "configMapGenerator": [
            {"name": "own", "files": ["slow_simulator.py"]},
            {"name": "millpond-common", "behavior": "merge", "literals": common},
            {"name": "millpond-run", "behavior": "merge", "literals": run},
        ],
        "patches": [{"patch": json.dumps(patch), "target": {"kind": "StatefulSet|Job|Deployment"}}],
    }
    (folder / "kustomization.yaml").write_text(yaml.safe_dump(overlay))


@pytest.mark.parametrize("components", [["tls"], ["tls", "ranks", "shards"]], ids=" ".join)
def test_a_run_is_scaled_loses_its_pods_and_reaches_the_target(
    components, image, kubectl, tmp_path
):
    cert, key = make_certificate(tmp_path / "tls", "DNS:millpond-server")
    files = [
        f"--from-file={each}" for each in (f"tls.crt={cert}", f"tls.key={key}", f"ca.crt={cert}")
    ]
    kubectl("create", "secret", "generic", "millpond-tls", *files)
    token = f"--from-literal=token={secrets.token_hex()}"
    kubectl("create", "secret", "generic", "millpond-token", token)
    write_overlay(tmp_path, image, components)
    kubectl("apply", "--kustomize", tmp_path)

    for actors in (1, 3, 2):
        kubectl("scale", "deployment/millpond-actor", f"--replicas={actors}")
        soon(lambda actors=actors: kubectl.stepping() == actors)
    if "shards" in components:
        assert list(kubectl.status()["shards"].values()) == [True, True]
    kubectl.wait_for_updates()

    kubectl("delete", "pod/millpond-server-0")
    kubectl.wait_for_updates()
    running = kubectl("get", "pods", LEARNERS, "--field-selector=status.phase=Running", "-o=name")
    assert len(running.split()) == (2 if "ranks" in components else 1)
    kubectl("delete", max(running.split()))
    kubectl.wait_for_updates()

    kubectl("scale", "deployment/millpond-actor", "--replicas=4")
    soon(kubectl.is_done)
    logs = kubectl.logs(LEARNERS)
    assert "resuming after" in logs
    assert ("training as rank 1 of 2" in logs) == ("ranks" in components)
    assert float(re.search(r"stopped by until_return: .*return ([\d.]+)", logs)[1]) >= 475
    print(re.search("stopped by until_return.*", logs)[0])
