"""policy.safetensors: weights, with all that is needed to rebuild the policy in its metadata."""

import json
from pathlib import Path

from millpond_core.errors import MillpondError
from millpond_core.files import write_atomically
from millpond_core.policies.base import Policy, make_policy
from millpond_core.policies.settings import POLICIES
from millpond_core.run_folder import POLICY
from millpond_core.spaces import Spaces
from millpond_core.weights import dump_weights, read_weights

FORMAT_VERSION = 1


def save_policy(policy: Policy, path: Path) -> None:
    metadata = {
        "millpond_policy_format": str(FORMAT_VERSION),
        "kind": policy.settings.kind,
        "settings": json.dumps(policy.settings.to_section()),
        "spaces": Spaces(policy.observation_space, policy.action_space).to_json(),
    }
    write_atomically(path, dump_weights(policy.state_dict(), metadata))


def load_policy(path: str | Path) -> Policy:
    """The policy in a file or in a run's folder, on the CPU and in evaluation mode."""
    path = Path(path) / POLICY if Path(path).is_dir() else Path(path)
    weights, metadata = read_weights(path, "policy", FORMAT_VERSION)
    settings = POLICIES.parse(json.loads(metadata["settings"]), "policy")
    policy = make_policy(settings, Spaces.from_json(metadata["spaces"]))
    try:
        policy.load_state_dict(weights)
    except RuntimeError as error:
        raise MillpondError(f'{path} does not fit policy "{settings.kind}": {error}') from None
    return policy.eval()
