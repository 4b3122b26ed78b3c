"""A run whose learner and actor compile a user's policy to machine code."""

import pytest

import millpond
from support import ROOT, lines_of


@pytest.mark.timeout(600)
def test_a_compiled_policy_of_a_users_learns(tmp_path):
    config = {"policy": {"kind": "two-towers"}, "actor": {"compile": True}}
    config |= {"env": {"id": "CartPole-v1", "lanes": 64}}
    config |= {"learners": {"main": {"compile": True, "device": "cpu", "threads": 1}}}
    plugins = [ROOT / "benchmarks/speed/two_towers.py"]
    summary = millpond.train(config, plugins=plugins, until_return=100, out=tmp_path)
    assert summary["stopped_by"] == "until_return"
    assert lines_of(tmp_path)[-1]["skipped_updates"] == 0
    for log in ("learner.log", "actor-0.log"):
        assert "compiling the policy" in (tmp_path / "logs" / log).read_text()
