"""Tells the released code from today's, so that neither can stand in for the other unnoticed.

Every process that these tests start loads this file, a command as its `--plugin`.
Loading it fails unless the process runs the code that `EXPECTED_CODE` names.
"""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
INSTALLED = ROOT / ".venv-released/6617f6c"


def loaded_code():
    """Returns where the loaded Millpond modules come from: "released", "today", or their paths."""
    origins = set()
    for name, module in list(sys.modules.items()):
        if name.startswith("millpond") and getattr(module, "__file__", None):
            path = Path(module.__file__).resolve()
            if path.is_relative_to(INSTALLED):
                origins.add("released")
            elif path.is_relative_to(ROOT) and "site-packages" not in path.parts:
                origins.add("today")
            else:
                origins.add(str(path))
    return origins


if expected := os.environ.get("EXPECTED_CODE"):
    assert loaded_code() == {expected}, f'expected "{expected}" code, but found {loaded_code()}'
