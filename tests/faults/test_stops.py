"""Runs and servers that are stopped by signals, and what they have saved by then."""

import json
import os
import shlex
import signal
import time

import numpy as np
import pytest

import millpond
from millpond import Client
from millpond_learner.saving.checkpoint import load_checkpoint
from numbered import Numbered, every_id
from processes import family_of, service_of
from support import ENDLESS, ROOT, eventually, lines_of, logged, run_command, table_status

SLOW_SAVER = ROOT / "tests/plugins/slow_saver.py"


def under_way(launch, folder, *arguments, **options):
    train = launch("train", *arguments, *ENDLESS, "--out", folder, **options)
    eventually(lambda: len(lines_of(folder)) >= 3)
    return train


def assert_all_is_saved(folder):
    last = lines_of(folder)[-1]
    summary = json.loads((folder / "summary.json").read_text())
    assert (summary["stopped_by"], summary["env_steps"]) == ("interrupt", last["env_steps"])
    assert load_checkpoint(folder / "checkpoint.safetensors")["report"]["latest"] == last
    assert len(list(folder.glob("snapshots/*.final.snapshot"))) == 1


@pytest.mark.parametrize("order", [list, reversed], ids=["parents first", "children first"])
def test_sigterm_to_every_process_of_a_job_loses_nothing(order, launch, tmp_path):
    train = under_way(launch, tmp_path, "cartpole")
    for pid in order(family_of(train.pid)):
        os.kill(pid, signal.SIGTERM)
    output = train.communicate(timeout=60)[0]
    assert (train.returncode, "Traceback" in output, "are lost" in output) == (130, False, False)
    assert_all_is_saved(tmp_path)


def test_ctrl_c_says_what_was_saved_and_its_command_resumes_with_no_step_dropped(launch, tmp_path):
    train = launch("train", "cartpole", *ENDLESS, "--token=sesame", cwd=tmp_path)
    folder = eventually(lambda: next(tmp_path.glob("runs/*"), None))
    eventually(lambda: len(lines_of(folder)) >= 3)
    train.send_signal(signal.SIGINT)
    *_, stopped, resume = train.communicate(timeout=60)[0].splitlines()
    assert_all_is_saved(folder)
    before = lines_of(folder)
    assert stopped == (
        f"Stopped after {before[-1]['env_steps']:,} steps. Saved in runs/{folder.name}: "
        "policy.safetensors, checkpoint.safetensors, summary.json, snapshots/000001.final.snapshot."
    )
    assert resume == (
        f"Resume it: millpond train cartpole {' '.join(ENDLESS)} --token=TOKEN "
        f"--out runs/{folder.name}"
    )

    steps = before[-1]["env_steps"] + 4 * 2048
    arguments = shlex.split(resume.removeprefix("Resume it: millpond "))
    code, output = run_command(*arguments, f"--steps={steps}", cwd=tmp_path)
    assert code == 0, output
    lines = lines_of(folder)
    assert (lines[: len(before)], len(lines)) == (before, len(before) + 4)
    assert lines[-1]["dropped_steps"]["stale"] == 0


@pytest.fixture
def saving_slowly(launch, tmp_path):
    """A run that has had one signal, and whose learner is in the middle of its last save."""

    def stop(first_signal):
        (tmp_path / "slow.toml").write_text(
            '[env]\nid = "CartPole-v1"\n[learners.main]\nalgorithm = "slow-saver"\n'
        )
        arguments = ("slow.toml", "--plugin", SLOW_SAVER)
        train = under_way(launch, tmp_path / "run", *arguments, cwd=tmp_path)
        (tmp_path / "hold").touch()
        train.send_signal(first_signal)
        eventually((tmp_path / "saving").exists)
        return train

    yield stop
    (tmp_path / "hold").unlink(missing_ok=True)


def test_neither_more_sigterms_nor_one_ctrl_c_cut_a_save_short(saving_slowly, tmp_path):
    train = saving_slowly(signal.SIGTERM)
    for pid in (train.pid, service_of(train, "learner")):
        os.kill(pid, signal.SIGTERM)
    train.send_signal(signal.SIGINT)
    assert logged(train, r"waiting for (\S+) to save") == "learner"
    (tmp_path / "hold").unlink()
    assert train.wait(60) == 130
    assert_all_is_saved(tmp_path / "run")


def test_a_second_ctrl_c_cuts_the_save_short_and_says_what_was_lost(saving_slowly, tmp_path):
    train = saving_slowly(signal.SIGINT)
    train.send_signal(signal.SIGINT)
    output = train.communicate(timeout=60)[0]
    assert train.returncode == 130
    assert "cut learner short: its updates since the last checkpoint are lost" in output
    assert "cut replay-server short: its unserved paths" in output
    assert "summary.json" not in output


def begin_last_snapshot(server, first_signal):
    """Fills the server, signals it, and returns its steps once it is writing them out."""
    source = Numbered(8, width=1024)
    with Client(server.address) as client, client.writer("windows") as writer:
        for _ in range(15):
            writer.write(source.chunk(200))
    server.process.send_signal(first_signal)
    while not any(server.folder.glob("snapshots/.*.partial")):
        assert server.process.poll() is None
        time.sleep(0.001)
    return source


def test_a_second_sigterm_leaves_a_server_to_finish_its_last_snapshot(server):
    source = begin_last_snapshot(server, signal.SIGTERM)
    server.stop()
    server.start()
    with Client(server.address) as client:
        held = client.top_priorities("windows", 24_000, fields="id")["id"][:, 0]
    assert np.array_equal(np.sort(held), every_id(source))


def test_a_second_ctrl_c_has_a_server_say_what_it_gave_up(server):
    begin_last_snapshot(server, signal.SIGINT)
    server.process.send_signal(signal.SIGINT)
    output = server.process.communicate(timeout=60)[0]
    assert "cut the save short: the unserved paths, and the windows since the last" in output
    assert list(server.folder.glob("snapshots/*")) == []


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_a_server_that_is_started_again_knows_that_the_run_has_finished(ending, server):
    with Client(server.address) as client, client.writer("paths") as writer:
        with Client(server.address) as learner:
            learner.publish({})
            assert writer.next_policy().version == 1
            learner.finish()
        getattr(server, ending)()
        server.start()
        assert client.status()["finished"]
        assert writer.next_policy() is None


def test_train_ends_if_the_server_is_killed_while_a_second_learner_is_behind(launch, tmp_path):
    second = ("learners.second.algorithm=onlooker", "learners.second.table=windows")
    train = launch(
        *("train", "cartpole-dqn", "--steps=3000", "--out", tmp_path),
        *("--plugin", ROOT / "tests/plugins/odd_things.py"),
        *(f"--set={each}" for each in (*second, "learners.second.batch_size=1")),
    )
    eventually(lambda: lines_of(tmp_path / "second"))
    held = service_of(train, "learner-second")
    os.kill(held, signal.SIGSTOP)
    try:
        eventually((tmp_path / "summary.json").exists)
        eventually(lambda: json.loads((tmp_path / "replay-ledger.json").read_text())["finished"])
        os.kill(service_of(train, "replay-server"), signal.SIGKILL)
    finally:
        os.kill(held, signal.SIGCONT)
    output = train.communicate(timeout=90)[0]
    assert train.returncode == 0, output


def test_a_run_whose_folder_is_moved_says_the_cure_and_keeps_its_last_save(launch, tmp_path):
    folder = tmp_path / "run"
    train = under_way(launch, folder, "cartpole", "--set=learners.main.checkpoint_seconds=0.2")
    folder.rename(tmp_path / "moved")
    assert logged(train, "metrics.jsonl.*has been moved or deleted; (move it back)")
    train.terminate()
    output = train.communicate(timeout=60)[0]
    assert (train.returncode, "Traceback" in output) == (130, False)
    assert "copy its files over those of the moved folder" in output
    assert not any("Traceback" in log.read_text() for log in tmp_path.glob("*/logs/*"))
    saved = load_checkpoint(folder / "checkpoint.safetensors")["report"]["latest"]
    assert saved["env_steps"] > lines_of(tmp_path / "moved")[-1]["env_steps"]
    millpond.load_policy(folder)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(launch, tmp_path):
    command = ("train", "cartpole", "--out", tmp_path)
    for steps in (4096, 8192):
        assert run_command(*command, f"--steps={steps}")[0] == 0
    with (tmp_path / "checkpoint.safetensors").open("r+b") as file:
        file.seek(-40_000, os.SEEK_END)
        file.write(bytes(16_384))
    code, output = run_command(*command, "--steps=12288")
    assert code == 0, output
    assert "its checksum is wrong); going back to checkpoint.previous.safetensors" in output
    assert [line["env_steps"] for line in lines_of(tmp_path)] == list(range(2048, 12289, 2048))
    assert (tmp_path / "checkpoint.safetensors.damaged").exists()


def test_an_empty_ledger_is_named_with_a_cure_that_works(server):
    with Client(server.address) as client, client.writer("windows") as writer:
        writer.write(Numbered(2).chunk(10))
    server.stop()
    (ledger := server.folder / "replay-ledger.json").write_text("")
    config = server.folder / "tables.toml"
    code, output = run_command(
        "replay-server", config, "--listen=127.0.0.1:0", "--out", ledger.parent
    )
    assert (code, output.count("\n"), "empty or damaged: delete it" in output) == (2, 1, True)
    ledger.unlink()
    server.start()
    with Client(server.address) as client:
        assert table_status(client, "windows")["inserted_steps"] == 20
