"""`train` on a disk that fills. It is a small tmpfs, which only that command's processes see."""

import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest

from support import ENDLESS, eventually, logged


def test_it_is_said_on_the_terminal_and_nothing_is_called_saved_that_was_not(launch, tmp_path):
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=8m tmpfs "$0" && exec "$@"']
    if subprocess.run([*mounted, tmp_path, "true"], capture_output=True).returncode:
        pytest.skip("needs `unshare`, and the right to mount")
    often = "--set=learners.main.checkpoint_seconds=0.2"
    train = launch(
        "train", "cartpole", *ENDLESS, often, "--out", tmp_path / "run", prefix=[*mounted, tmp_path]
    )
    disk = Path(f"/proc/{train.pid}/root", *tmp_path.parts[1:])
    eventually((disk / "run/policy.safetensors").exists)
    with (disk / "filler").open("wb", 0) as filler:
        for _ in range(20):  # A save that was under way frees a little.
            with suppress(OSError):
                while True:
                    filler.write(bytes(4096))
            time.sleep(0.02)
    assert (
        logged(train, "warning from learner: cannot save to .*: (.*)") == "No space left on device"
    )
    train.send_signal(signal.SIGINT)
    stopped = logged(train, r"Saved in \S+: (.*)")
    assert "safetensors" not in stopped
