"""Everything at its newest: conda-forge's Python, and what PyPI has for it. That is about 3 GB."""

import json
import shutil
import subprocess

import pytest

from support import ROOT


@pytest.mark.timeout(1800)
@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")
def test_cartpole_is_solved_on_the_newest_python_and_dependencies(tmp_path):
    home, run = ROOT / ".venv-conda", tmp_path / "run"
    for command in (
        ["micromamba", "create", "-y", "-q", "-p", home, "-c", "conda-forge", "python", "uv"],
        [home / "bin/uv", "pip", "install", "-q", "--python", home / "bin/python", "-e", ROOT],
        [home / "bin/millpond", "train", "cartpole", "--until-return", "475", "--out", run],
    ):
        subprocess.run(command, check=True)
    assert json.loads((run / "summary.json").read_text())["stopped_by"] == "until_return"
