"""Runs whose learner and actor compile to machine code, or find that they cannot."""

import json
import re
import signal

import pytest

import millpond
from support import ROOT, eventually, lines_of, run_command

pytestmark = [pytest.mark.compiles, pytest.mark.timeout(600)]

LOGS = ("learner.log", "actor-0.log")
COMPILING = {"actor.compile": True, "learners.main.compile": True}


@pytest.mark.parametrize("is_static", [True, False])
def test_a_compiled_policy_of_a_users_learns(is_static, tmp_path):
    kind = f"own-{is_static}"
    plugin = tmp_path / f"own_{is_static}.py"
    text = (ROOT / "benchmarks/speed/two_towers.py").read_text().replace("two-towers", kind)
    plugin.write_text(text.replace("static = True", f"static = {is_static}"))
    config = {"env": {"id": "CartPole-v1", "lanes": 64}, "policy": {"kind": kind}}
    overrides = COMPILING | {"learners.main.device": "cpu", "learners.main.threads": 1}
    out = tmp_path / "run"
    summary = millpond.train(
        config, overrides=overrides, plugins=[plugin], until_return=100, out=out
    )
    assert (summary["stopped_by"], summary["execution"]) == ("until_return", "compiled")
    assert lines_of(out)[-1]["skipped_updates"] == 0
    for log in LOGS:
        assert ("compiled in" if is_static else "torch.compile") in (out / "logs" / log).read_text()


def test_with_no_compiler_a_run_falls_back_to_eager_and_says_so(tmp_path):
    variables = {
        "CXX": str(tmp_path / "missing"),
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"),
    }
    settings = [f"--set={key}=true" for key in COMPILING]
    out = tmp_path / "run"
    arguments = "train", "cartpole", "--until-return=100", "--out", out, *settings
    code, output = run_command(*arguments, variables=variables)
    summary = json.loads((out / "summary.json").read_text())
    assert (code, summary["stopped_by"], summary["execution"]) == (0, "until_return", "eager")
    assert 'execution falls back to "eager"' in output
    for log in LOGS:
        assert "install g++" in (out / "logs" / log).read_text()


@pytest.mark.parametrize("log", LOGS)
def test_ctrl_c_stops_a_run_while_it_compiles(log, launch, tmp_path):
    out, variables = tmp_path / "run", {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    key = "learners.main" if log == "learner.log" else "actor"
    run = launch(
        "train", "cartpole", f"--set={key}.compile=true", "--out", out, variables=variables
    )
    eventually(lambda: any((tmp_path / "cache").rglob("*.cpp")))
    assert "compiling" in (out / "logs" / log).read_text()
    run.send_signal(signal.SIGINT)
    output = run.communicate(timeout=30)[0]
    assert (run.returncode, "Stopped before the first update" in output) == (130, True), output
    assert not re.search("Traceback|falls back|compiled in", (out / "logs" / log).read_text())
