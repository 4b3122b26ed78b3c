"""A replay server in a process of its own, which comes back at the same address."""

from support import logged

TABLES = """
[tables.paths]
capacity = 20_000
device = "cpu"

[tables.windows]
kind = "window"
capacity = 200_000
window = 4
alpha = 1
device = "cpu"
"""


class ServerProcess:
    def __init__(self, launch, folder, *flags, **options):
        self.folder, self.address, self.process = folder, "127.0.0.1:0", None
        (folder / "tables.toml").write_text(TABLES)
        self._launch = lambda: launch(
            *("replay-server", folder / "tables.toml", "--out", folder, *flags),
            f"--listen={self.address}",
            **options,
        )
        self.start()

    def start(self):
        self.process = self._launch()
        self.address = logged(self.process, r"listening on (\S+)")

    def stop(self):
        self.process.terminate()
        assert self.process.wait(60) == 0

    def kill(self):
        self.process.kill()
        self.process.wait()
