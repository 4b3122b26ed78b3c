"""Finds the spaces of a run that has no actor to report them."""

from millpond.config.config import Config
from millpond.launch.user_code import UserCode
from millpond_actor.environments import open_vector, steps_as_a_whole
from millpond_core.client.client import Client
from millpond_core.data.dataset_spaces import declared_entries
from millpond_core.data.tree import dotted
from millpond_core.errors import ConfigError
from millpond_core.policies.spaces.entries import without
from millpond_core.policies.spaces.supported import Spaces
from millpond_core.system.settings import MAIN


def find_spaces(config: Config, code: UserCode, client: Client) -> Spaces:
    """Returns the spaces of the config's environment if it names one, or else of its dataset."""
    env = config.env
    if not env.id:
        notes = client.describe(config.learners[MAIN].table)["dataset"]
        return _spaces_of_dataset(notes, env.drop_obs)
    code.load()
    if not steps_as_a_whole(env):
        env = env.model_copy(update={"lanes": 1})
    with open_vector(env) as vector:
        return vector.spaces


def _spaces_of_dataset(notes: dict[str, str], drop_obs: tuple[str, ...]) -> Spaces:
    if not notes:
        raise ConfigError("the server's table has loaded no dataset: give it the learner's config")
    try:
        from minari.serialization import deserialize_space
    except ImportError:
        raise ConfigError("datasets need Minari: pip install 'millpond[minari]'") from None
    observation, action = notes["observation_space"], notes["action_space"]
    texts = [dotted(path) for path, entry in declared_entries(observation, ()).items() if not entry]
    kept = without(deserialize_space(observation), [*texts, *drop_obs])
    return Spaces(kept, deserialize_space(action))
