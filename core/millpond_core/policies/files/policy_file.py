"""The file policy.safetensors: weights, with metadata from which the policy can be rebuilt."""

import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from millpond_core.errors import ConfigError, DamagedFileError, MillpondError
from millpond_core.migrations import POLICY_VERSION, migrate_policy
from millpond_core.policies.base import Policy, make_policy
from millpond_core.policies.settings import POLICIES
from millpond_core.policies.spaces.supported import Spaces
from millpond_core.system.files import write_atomically
from millpond_core.system.run_folder import POLICY
from millpond_core.tensors.weights import dump_file, read_file

_CURE = (
    "put a copy in its place, or resume the run, which writes it again; "
    "a finished run needs more --steps, or a higher --until-return if that ended it"
)


class SavedPolicy(NamedTuple):
    """What a policy's file holds. `section` is its [policy] section, not yet checked."""

    path: Path
    weights: dict[str, Tensor]
    section: dict[str, Any]
    spaces: Spaces


def save_policy(policy: Policy, path: str | Path) -> None:
    """Saves a policy for `load_policy`, `millpond evaluate`, `millpond export` and `--from`.

    The file has its weights, its settings and its spaces. A reader never sees half of it.

    Args:
        policy: One that `load_policy` gave, or one of a class that `register_policy` has named.
            It may be on any device.
        path: The file to write, whose folder is made if need be. In a folder that exists already,
            the file is policy.safetensors.

    Raises:
        ConfigError: It is no `Policy`, its class is not registered, or Millpond cannot use one of
            its spaces.
        OSError: The file cannot be written.
    """
    data = dump_policy(policy, _kind_of(policy))
    path = _file_at(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, data)


def dump_policy(policy: Policy, kind: str | None = None) -> bytes:
    """Returns the bytes of a policy's file. `kind` replaces that of its settings."""
    kind = kind or policy.settings.kind
    metadata = {
        "kind": kind,
        "settings": json.dumps(policy.settings.to_section() | {"kind": kind}),
        "spaces": Spaces(policy.observation_space, policy.action_space).to_json(),
    }
    return dump_file(policy.state_dict(), metadata, "policy", POLICY_VERSION)


def load_policy(path: str | Path) -> Policy:
    """Loads a trained policy.

    Args:
        path: A policy's .safetensors file, or the folder of a run that has saved one.

    Returns:
        The policy, on the CPU and in evaluation mode.

    Raises:
        ConfigError: The policy's kind is not registered. Import its plugin first.
        MillpondError: The file is damaged or is no policy, comes from a newer Millpond, or has
            weights that do not fit the policy's class.
    """
    path, weights, section, spaces = read_policy(path)
    try:
        settings = POLICIES.parse(section, "policy")
    except ConfigError as error:
        raise ConfigError(f"cannot use the settings that {path} holds: {error}") from None
    policy = make_policy(settings, spaces)
    try:
        policy.load_state_dict(weights)
    except RuntimeError as error:
        raise MillpondError(f'{path} does not fit policy "{settings.kind}": {error}') from None
    return policy.eval()


def policy_from_bytes(data: bytes) -> Policy:
    """Undoes `dump_policy`."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(data)
        return load_policy(file.name)


def read_policy(path: str | Path) -> SavedPolicy:
    """Reads a policy's file, or that of a run's folder. It needs none of the user's classes."""
    path = _file_at(path)
    try:
        weights, metadata, version = read_file(path, "policy", POLICY_VERSION)
        section = dict(json.loads(metadata["settings"]))
        spaces = Spaces.from_json(metadata["spaces"])
        weights, section = migrate_policy(weights, section, json.loads(metadata["spaces"]), version)
    except DamagedFileError as error:
        raise DamagedFileError(f"{error}: {_CURE}") from None
    except (ValueError, LookupError, TypeError) as error:  # Not every file has a checksum.
        raise DamagedFileError(f"the policy {path} is damaged ({error!r}): {_CURE}") from None
    return SavedPolicy(path, weights, section, spaces)


def _file_at(path: str | Path) -> Path:
    return Path(path, POLICY) if Path(path).is_dir() else Path(path)


def _kind_of(policy: object) -> str:
    """Returns the name of a policy's class. Settings that a user has made have the default one."""

    def full_name(kind: type) -> tuple[str, str]:
        return kind.__module__, kind.__qualname__  # A notebook may have defined the class again.

    names = [n for n in POLICIES.names if full_name(POLICIES.load(n)) == full_name(type(policy))]
    if not (names and isinstance(policy, Policy)):
        raise ConfigError(
            f"a {type(policy).__name__} could not be loaded again: make it a subclass of "
            "millpond.Policy, and name its class with millpond.register_policy"
        )
    return policy.settings.kind if policy.settings.kind in names else names[0]
