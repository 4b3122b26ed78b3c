"""Worker processes, the watchdog and config checks must start without torch."""

import subprocess
import sys

LIGHT_MODULES = [
    "millpond_actor.environments",
    "millpond_actor.heartbeat",
    "millpond_actor.settings",
    "millpond_actor.vectors.worker_process",
    "millpond_core.policies.spaces.inputs",
]


def test_the_light_modules_do_not_import_torch():
    program = f"import sys, {', '.join(LIGHT_MODULES)}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
