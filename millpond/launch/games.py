"""The players of a run's game, for the commands that look at them before they start."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from millpond.config.config import Config
from millpond_core.policies.opponents import file_of
from millpond_core.system.run_folder import policy_file

if TYPE_CHECKING:
    from millpond_core.policies.base import Policy
    from millpond_core.policies.spaces.supported import Spaces


def check_game(config: Config, folder: Path | None) -> None:
    """Makes one game, and raises `ConfigError` if the config's players do not fit it.

    `folder` is that of the run, which has copies of its saved opponents if it is resumed.
    """
    against = config.evaluation.against
    given = {
        "[agents]": config.agents,
        "[self_play]": config.self_play,
        "evaluation.against": against,
    }
    if not any(given.values()):
        return

    # These import torch, which takes seconds.
    import torch

    from millpond_actor.environments import open_vector
    from millpond_actor.games.evaluation import Company
    from millpond_actor.games.players import Opponents, RandomPlayer
    from millpond_actor.games.rollout import check_has_rivals
    from millpond_actor.games.seating import as_a_game
    from millpond_actor.heartbeat import Heartbeat
    from millpond_actor.stepping.driver import call_env
    from millpond_core.policies.base import make_policy

    def policy_of(name: str, spaces: "Spaces") -> "Policy":
        if name not in config.playing:
            return saved_policies(folder, config.playing)(name, spaces)
        return make_policy(config.policies[name], seating.spaces_of(name))

    heartbeat = Heartbeat()
    one_game = config.env.model_copy(update={"lanes": 1})
    with call_env(heartbeat, open_vector, one_game) as opened, torch.random.fork_rng([]):
        vector = as_a_game(opened, next(key for key, value in given.items() if value))
        company = Company(config.playing[0], config.playing, config.agents, against)
        seating = company.seating(vector)
        opponents = Opponents(vector, 0, policy_of, heartbeat)
        for seat, name in enumerate(seating.players):
            opponents.player(name, seat)
        if config.self_play:
            check_has_rivals(seating, config.playing)
            for name in config.self_play.opponents:
                for seat in seating.seats_of(*config.playing):
                    opponents.player(name, seat)
        for game in range(vector.agents):
            company.line_up(seating, RandomPlayer(vector.spaces_of(0), 0), opponents, game)


def saved_policies(folder: Path | None, learners: list[str]) -> Callable[[str, "Spaces"], "Policy"]:
    """Returns what loads a player's policy: a learner's of the run in `folder`, or a saved one."""

    def policy_of(name: str, spaces: "Spaces") -> "Policy":
        from millpond_core.policies.files.policy_file import load_policy

        if folder and name in learners:
            return load_policy(policy_file(folder if name == learners[0] else folder / name))
        return load_policy(file_of(name, folder, learners))

    return policy_of
