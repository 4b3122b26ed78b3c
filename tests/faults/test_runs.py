"""Whole runs whose environments, algorithms or processes fail."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import millpond
from millpond import WindowTable
from processes import service_of
from support import ENDLESS, ROOT, eventually, lines_of, logged, run_command, scrape

FAULTY = ROOT / "tests/plugins/faulty.py"
CAUSES = {
    "raise": "the wheel came off",
    "nan": '"reward" at step 1 of lane 0 is nan',
    "segfault": "was killed by SIGSEGV",
    "hang": r"hung for 2 s \(actor.hang_seconds\)",
}


def faulty_run(serve, launch, folder, faults, *assignments):
    (queue := folder / "faults").mkdir()
    for number, fault in enumerate(faults):
        (queue / f"{number}.{fault}").touch()
    client = serve(WindowTable("windows", 100_000, window=3, samples_per_insert=1))
    joining = ("--server", client.server.address, "--plugin", FAULTY)
    assignments += ("env.lanes=1", "actor.hang_seconds=2", f"env.kwargs.folder={queue}")
    launch(
        *("learner", "cartpole-dqn", "--env=Faulty", "--out", folder / "run", *joining),
        *(f"--set={each}" for each in assignments),
    )
    return client, launch("actor", *joining)


def test_an_environment_that_fails_is_counted_and_rebuilt(serve, launch, tmp_path):
    client, actor = faulty_run(serve, launch, tmp_path, CAUSES, "actor.max_failures=2")
    for cause in CAUSES.values():
        assert re.search(cause, logged(actor, "rebuilding the environment, which failed: (.*)"))
    eventually(lambda: [e for e in client.status()["fleet"].values() if e["steps"] > 100])
    figures = scrape(client.server.metrics_address)
    assert [n for key, n in figures.items() if key[0] == "millpond_fleet_env_failures_total"] == [4]
    # Each life lost the chunk that it was making, and no window runs on into the next life.
    batch = client.top_priorities("windows", 100_000)
    steps, mask = batch["obs"][..., 1], batch.info.mask
    assert ((steps[:, 1:] == steps[:, :-1] + 1) | ~mask[:, 1:]).all()
    assert (steps[:, 0] == 0).sum() == 5
    assert batch["reward"].isfinite().all()


@pytest.mark.parametrize("fault", ["raise", "segfault"])
def test_one_that_keeps_failing_stops_the_actor_with_the_cause(fault, serve, launch, tmp_path):
    settings = ("actor.max_failures=2", "actor.chunk_length=64")
    _, actor = faulty_run(serve, launch, tmp_path, [fault] * 3, *settings)
    last = actor.communicate(timeout=90)[0].splitlines()[-1]
    assert actor.returncode == 1
    assert re.search(rf"failed 2 times in a row \(actor.max_failures\).*{CAUSES[fault]}", last)


def test_weights_that_are_not_finite_are_never_published(serve, launch, tmp_path):
    client = serve(max_lag=0)
    (config := tmp_path / "spoiled.toml").write_text(
        '[env]\nid = "CartPole-v1"\n[learners.main]\nalgorithm = "spoiler"\n'
        f"spoils = {[2, *range(4, 99)]}\n"
    )
    joining = ("--server", client.server.address, "--plugin", FAULTY)
    launch("actor", *joining)
    with ThreadPoolExecutor() as pool:
        watching = pool.submit(lambda: [each.weights for each in client.watch()])
        code, output = run_command("learner", config, "--out", tmp_path / "run", *joining)
        client.finish()
    assert (code, "20 updates in a row were not finite" in output) == (1, True)
    assert [each["skipped_updates"] for each in lines_of(tmp_path / "run")[:4]] == [0, 1, 1, 2]
    assert all(w.isfinite().all() for weights in watching.result() for w in weights.values())
    saved = millpond.load_policy(tmp_path / "run").state_dict()
    assert saved["actor.0.bias"].unique().tolist() == [2]


def test_a_second_learner_cannot_publish_over_a_live_one(serve, launch, tmp_path):
    client = serve(max_lag=1)
    joining = ("--server", client.server.address)
    launch("actor", *joining)
    first = launch("learner", "cartpole", *ENDLESS, "--out", tmp_path / "a", *joining)
    eventually(lambda: lines_of(tmp_path / "a"))
    code, output = run_command("learner", "cartpole", "--out", tmp_path / "b", *joining)
    assert (code, "has another publisher, which is still live" in output) == (1, True)
    versions = [line["policy_version"] for line in lines_of(tmp_path / "a")]
    assert (versions, first.poll()) == (list(range(2, len(versions) + 2)), None)


def test_train_restarts_killed_services_and_resumes_on_its_folder(launch, tmp_path):
    command = ("train", "cartpole", "--out", tmp_path, "--set=learners.main.checkpoint_seconds=0.2")
    train = launch(*command, *ENDLESS)

    def goes_on():
        count = len(lines_of(tmp_path))
        eventually(lambda: len(lines_of(tmp_path)) > count + 15)

    for service in ("replay-server", "learner", "actor"):
        goes_on()
        os.kill(service_of(train, service), signal.SIGKILL)
        assert service in logged(train, r"(\S+) was killed by SIGKILL, and is started again")
    goes_on()
    assert run_command(*command) == (2, f"error: another run is writing to {tmp_path}\n")
    train.terminate()
    assert train.wait(60) == 130
    kept = lines_of(tmp_path)

    code, output = run_command(*command, "--set=tables.paths.gamma=0.5")
    assert (code, "tables.paths.gamma was 0.99 and is now 0.5" in output) == (2, True)
    code, output = run_command(*command, f"--steps={kept[-1]['env_steps'] + 4096}")
    assert (code, output.startswith("Resuming")) == (0, True), output
    lines = lines_of(tmp_path)
    assert lines[:-2] == kept
    assert [line["env_steps"] for line in lines] == [2048 * (n + 1) for n in range(len(lines))]
    versions = [line["policy_version"] for line in lines]
    assert versions == sorted(set(versions))
    assert lines[-1]["episodes"] >= kept[-1]["episodes"]
    assert json.loads((tmp_path / "summary.json").read_text())["stopped_by"] == "steps"
