"""The file policy.safetensors: weights, with metadata from which the policy can be rebuilt."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from millpond_core.errors import ConfigError, DamagedFileError, MillpondError
from millpond_core.migrations import POLICY_VERSION, migrate_policy
from millpond_core.policies.base import Policy, make_policy
from millpond_core.policies.settings import POLICIES
from millpond_core.policies.spaces import Spaces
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


def save_policy(policy: Policy, path: Path) -> None:
    """Writes the file that `load_policy` reads. A reader never sees half of it."""
    write_atomically(path, dump_policy(policy))


def dump_policy(policy: Policy) -> bytes:
    """Returns the bytes of a policy's file."""
    metadata = {
        "kind": policy.settings.kind,
        "settings": json.dumps(policy.settings.to_section()),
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


def read_policy(path: str | Path) -> SavedPolicy:
    """Reads a policy's file, or that of a run's folder. It needs none of the user's classes."""
    path = Path(path)
    if path.is_dir():
        path /= POLICY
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
