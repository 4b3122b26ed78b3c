"""A file is loaded once whatever its path looks like, and a new version of a name replaces it."""

import sys
import types

import pytest

from millpond import ConfigError
from millpond.registering import registered
from millpond_core.system import plugins

CELL = """
import millpond

@millpond.register_env("{name}")
@millpond.register_wrapper("{name}")
def {function}():
    return {value}

@millpond.register_scorer("{name}")
class Marks(millpond.Scorer):
    value = {value}
"""


def run_in(module, monkeypatch, **parts):
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(CELL.format(name=module.__name__, **parts), vars(module))


def test_a_notebooks_cell_may_be_changed_and_run_again(monkeypatch):
    notebook = types.ModuleType("notebook")
    for value, function in enumerate(["make", "make", "renamed"]):
        run_in(notebook, monkeypatch, value=value, function=function)
        assert registered("environment", "notebook").single() == value
        assert (
            registered("wrapper", "notebook")() == registered("scorer", "notebook").value == value
        )


def test_a_file_may_be_reloaded_but_not_give_one_name_to_two_things(monkeypatch):
    script = types.ModuleType("script")
    script.__file__ = "script.py"
    for value in range(2):
        run_in(script, monkeypatch, value=value, function="make")
    with pytest.raises(ConfigError, match='"script" is registered already'):
        run_in(script, monkeypatch, value=2, function="another")
    assert registered("wrapper", "script")() == 1


@pytest.mark.parametrize("started_as", ["folder/../folder/plugin.py", "link.py"])
def test_a_script_that_is_its_own_plugin_is_not_run_again(started_as, tmp_path, monkeypatch):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/plugin.py").write_text("raise AssertionError")
    (tmp_path / "link.py").symlink_to("folder/plugin.py")
    monkeypatch.setitem(
        sys.modules, "x", types.SimpleNamespace(__file__=f"{tmp_path}/{started_as}")
    )
    monkeypatch.setattr(plugins, "loaded", [])
    plugins.load_plugins([tmp_path / "folder/plugin.py"])
    assert plugins.loaded == [str(tmp_path / "folder/plugin.py")]
