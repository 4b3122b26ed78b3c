import tempfile
from pathlib import Path

from surface import commands, library, live_run, protocol

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    # The run's services take seconds to start, so the rest is collected meanwhile.
    with live_run.started(folder / "run") as run:
        configs = commands.written_configs(folder / "configs")
        facts = {
            *commands.command_facts(),
            *commands.preset_facts(),
            *commands.header_facts(),
            *commands.config_facts(configs),
            *library.facts(server_keys=configs[0].written["server"]),
            *protocol.facts(),
            *live_run.facts(run),
        }
print("\n".join(sorted(facts)))
