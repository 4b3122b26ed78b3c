"""Runs the code of the tutorial and the guides, and checks that the reference is whole."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import millpond
from support import ROOT

DOCS = ROOT / "docs"
GUIDES = sorted((DOCS / "guides").glob("*.md"))
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def blocks_of(page):
    """The language, the file's name if it has one, and the text of each block of code."""
    for token in MarkdownIt().parse(page.read_text()):
        if token.type == "fence":
            language, name = re.fullmatch(r'(\w*)(?: title="(.*)")?', token.info).groups()
            yield language, name, token.content


def follow(page, folder):
    """Does what a reader would: saves the blocks that have a name, and runs the others."""
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    output = ""
    for language, name, text in blocks_of(page):
        if name:
            (folder / name).write_text(text)
        elif not text.startswith("pip install"):
            shell = {"sh": ["bash", "-e"], "python": [sys.executable]}[language]
            ran = subprocess.run(
                [*shell, "-c", text], cwd=folder, env=variables, capture_output=True, text=True
            )
            assert ran.returncode == 0, f"{text}\n{ran.stdout}\n{ran.stderr}"
            output += ran.stdout
    return output


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tutorial")
    return folder, follow(DOCS / "tutorial.md", folder)


def test_the_tutorial_gives_what_it_promises(tutorial):
    _, output = tutorial
    assert "no problems found" in output
    assert float(re.search(r"^success: (.*)", output, re.M)[1]) > 0.95


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_a_guide_can_be_followed_after_the_tutorial(page, tutorial, tmp_path):
    assert follow(page, shutil.copytree(tutorial[0], tmp_path / "copy"))


def test_the_optuna_example_prunes_through_the_callback(tmp_path):
    command = [sys.executable, ROOT / "examples/optuna_sweep.py", "--trials=3"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    summaries = [path.read_text() for path in tmp_path.glob("runs/sweep/*/summary.json")]
    pruned = sum('"stopped_by": "callback"' in each for each in summaries)
    assert (pruned > 0, f"{pruned} of 3 trials were pruned" in output) == (True, True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_fragments_parse_and_the_files_that_it_names_exist(page):
    for language, _, text in blocks_of(page):
        {"python": ast.parse, "toml": tomllib.loads}.get(language, str)(text)
    named = re.findall(r"`((?:examples|benchmarks|proto|deploy)/[\w/.-]+)`", page.read_text())
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: millpond\.(\w+)$", (DOCS / "api.md").read_text(), re.M)
    assert sorted(listed) == sorted(millpond.__all__)
