"""The number that sets the keys of one start of a server apart from those of the others."""

import json
import secrets
from pathlib import Path

from millpond_core.errors import ConfigError
from millpond_core.files import write_atomically
from millpond_core.run_folder import EPOCH, FORMAT_VERSION
from millpond_replay.windows.keys import EPOCHS


def next_epoch(folder: str | Path | None) -> int:
    """One more than the folder's last, saved before it is used; else a random one. Never 0,
    which is that of tables with no server.
    """
    epoch = secrets.randbelow(EPOCHS - 1) + 1
    if folder is None:
        return epoch
    path = Path(folder) / EPOCH
    try:
        if path.exists():
            epoch = int(json.loads(path.read_bytes())["epoch"]) % (EPOCHS - 1) + 1
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps({"format": FORMAT_VERSION, "epoch": epoch}).encode())
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ConfigError(f"cannot keep the server's epoch in {path}: {error}") from None
    return epoch
