"""Training from a real notebook."""

import nbclient
from nbformat.v4 import new_code_cell, new_notebook

CELL = """
class Coin(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), REWARD, True, False, {}
"""
TRAIN = "run = millpond.train('ppo', env=Coin, steps=8192, in_process=%s); run['mean_return']"
INTERRUPT = """
interrupt = lambda line: os.kill(os.getpid(), signal.SIGINT)
eager = {"actor.compile": False, "learners.main.compile": False}
millpond.train(
    "ppo", env=Coin, steps=10**9, out="stopped", overrides=eager, callback=interrupt, in_process=%s
)
"""


def test_a_notebook_trains_a_cell_twice_shows_the_curve_and_outlives_interrupts(tmp_path):
    cells = {
        "imports": "import os, signal, gymnasium, numpy as np, millpond",
        "define": CELL.replace("REWARD", "1.0"),
        "first": TRAIN % False,
        "change": CELL.replace("REWARD", "2.0"),
        "second": TRAIN % False,
        "in process": TRAIN % True,
        "curve": "from IPython.display import Image; Image(run['out'] + '/learning-curve.png')",
        "interrupt": INTERRUPT % False,
        "resume and interrupt": INTERRUPT % True,
        "after": "millpond.load_policy('stopped').action_space",
    }
    notebook = new_notebook(cells=[*map(new_code_cell, cells.values())])
    resources = {"metadata": {"path": tmp_path}}
    nbclient.NotebookClient(notebook, allow_errors=True, resources=resources).execute()
    outputs = dict(zip(cells, (cell.outputs for cell in notebook.cells), strict=True))

    def of_type(cell, kind):
        return [each for each in outputs[cell] if each.output_type == kind]

    errors = {name: each.ename for name in cells for each in of_type(name, "error")}
    assert errors == dict.fromkeys(["interrupt", "resume and interrupt"], "RunInterrupted")
    results = {name: each.data for name in cells for each in of_type(name, "execute_result")}
    returns = [results[name]["text/plain"] for name in ("first", "second", "in process")]
    assert returns == ["1.0", "2.0", "2.0"]
    for name in ("first", "in process"):
        (live,) = of_type(name, "display_data")
        assert "100% of 8,192" in live.data["text/plain"]
    assert "image/png" in results["curve"]
    assert results["after"]["text/plain"] == "Discrete(2)"
    for name in errors:
        printed = "".join(each.text for each in of_type(name, "stream"))
        assert "Saved in stopped: policy.safetensors, checkpoint.safetensors" in printed
