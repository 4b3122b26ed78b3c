"""An algorithm whose last save takes until a test lets it end."""

import time
from pathlib import Path

import millpond


@millpond.register_algorithm("slow-saver")
class SlowSaver(millpond.Algorithm):
    """While the file "hold" is in the working folder, a save makes the file "saving" and waits."""

    def update(self, batches, progress):
        next(batches)
        return {}

    def state_dict(self):
        while Path("hold").exists():
            Path("saving").touch()
            time.sleep(0.01)
        return {}

    def load_state_dict(self, state):
        pass
