import os
import re
import sys
from pathlib import Path

import pytest
import yaml

from deployment import DEPLOY, flag_variables, output_of


def built(tmp_path, overlay, *components):
    """By an overlay of the user's own, as the manual has them write. Gives resources by kind."""

    def relative(name):
        return os.path.relpath(DEPLOY / "kubernetes" / name, tmp_path)

    own = {"resources": [relative(overlay)], "components": [*map(relative, components)]}
    own["images"] = [{"name": "millpond", "newName": "registry.example/millpond"}]
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(own))
    (tmp_path / "all.yaml").write_text(text := output_of("kustomize", "build", tmp_path))
    return {
        each["kind"]: each for each in yaml.safe_load_all(text)
    }  # The server's Service is last.


def pods(resources):
    return [resources[kind]["spec"]["template"] for kind in ("StatefulSet", "Job", "Deployment")]


@pytest.mark.parametrize(
    "parts",
    [["base"], ["gpu"], ["gpu", "tls"], ["gpu", "tls", "ranks", "shards"]],
    ids=" with ".join,
)
def test_the_manifests_validate_and_set_only_variables_that_exist(parts, tmp_path):
    resources = built(tmp_path, *parts)
    validator = Path(sys.executable).with_name("kubernetes-validate")
    passed = output_of(validator, "--strict", tmp_path / "all.yaml").count(" passed ")
    assert passed == 7 + 2 * ("ranks" in parts)
    assert set(re.findall(r"MILLPOND_\w+", (tmp_path / "all.yaml").read_text())) <= flag_variables()
    for pod in pods(resources):
        (container,) = pod["spec"]["containers"]
        assert container["image"].startswith("registry.example/millpond:")
        assert {"name": "token", "secret": {"secretName": "millpond-token"}} in pod["spec"][
            "volumes"
        ]
        assert pod["metadata"]["annotations"]["prometheus.io/port"] == "9420"
    assert resources["Service"]["spec"]["selector"] == pods(resources)[0]["metadata"]["labels"]


def test_only_the_learner_gets_a_gpu_and_only_the_server_the_tls_key(tmp_path):
    resources = built(tmp_path, "gpu", "tls", "pod-monitor")
    containers = [pod["spec"]["containers"][0] for pod in pods(resources)]
    gpus = [each["resources"].get("limits", {}).get("nvidia.com/gpu") for each in containers]
    assert gpus == [None, "1", None]
    mounts = [{mount["name"] for mount in each["volumeMounts"]} for each in containers]
    assert [("ca" in each, "tls" in each) for each in mounts] == [(1, 1), (1, 0), (1, 0)]
    assert "--health=0.0.0.0:7421" in containers[0]["args"]
    assert containers[0]["readinessProbe"]["grpc"]["port"] == 7421
    selector = resources["PodMonitor"]["spec"]["selector"]["matchLabels"]
    assert all(selector.items() <= pod["metadata"]["labels"].items() for pod in pods(resources))


def test_other_pods_reach_a_rank_only_for_its_metrics(tmp_path):
    resources = built(tmp_path, "base", "ranks")
    policy = resources["NetworkPolicy"]["spec"]
    chosen = policy["podSelector"]["matchLabels"].items()
    labels = [pod["metadata"]["labels"].items() for pod in pods(resources)]
    assert [chosen <= each for each in labels] == [False, True, False]
    assert policy["policyTypes"] == ["Ingress"]
    among_ranks = {"from": [{"podSelector": policy["podSelector"]}]}
    assert policy["ingress"] == [among_ranks, {"ports": [{"port": 9420}]}]
