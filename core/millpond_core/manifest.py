"""environment.json: which environment a run was trained on, and how its first actor stepped it."""

import json
from pathlib import Path

from millpond_core.errors import ConfigError
from millpond_core.files import write_atomically
from millpond_core.proto import replay_pb2 as pb
from millpond_core.run_folder import ENVIRONMENT, FORMAT_VERSION
from millpond_core.status import status_to_dict


def write_manifest(folder: Path, environment: pb.Environment) -> None:
    # As text, because many readers of JSON round a number of 64 bits.
    described = status_to_dict(environment) | {"config_hash": str(environment.config_hash)}
    text = json.dumps({"format": FORMAT_VERSION, **described}, indent=2) + "\n"
    write_atomically(folder / ENVIRONMENT, text.encode())


def read_manifest(folder: Path) -> pb.Environment | None:
    if not (path := folder / ENVIRONMENT).exists():
        return None
    try:
        described = json.loads(path.read_bytes())
        if described.pop("format") != FORMAT_VERSION:
            raise ConfigError(f"{path} has a format that needs a newer Millpond")
        return pb.Environment(**described | {"config_hash": int(described["config_hash"])})
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ConfigError(f"cannot read {path}: {error!r}") from None
