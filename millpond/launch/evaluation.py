"""Playing episodes with a saved policy."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from millpond.config import sources
from millpond.config.games import parse_agents, playing_learners
from millpond.launch.games import saved_policies
from millpond_actor.settings import (
    MAX_EVALUATED_STEPS,
    ActorSettings,
    EnvSettings,
    EvaluationSettings,
)
from millpond_core.errors import ConfigError
from millpond_core.system import run_folder
from millpond_core.system.run_info import read_environment


def evaluate(
    source: Path,
    episodes: int,
    seed: int,
    deterministic: bool,
    video: Path | None = None,
    max_steps: int = MAX_EVALUATED_STEPS,
    overrides: Mapping[str, Any] | None = None,
    against: str | None = None,
) -> dict[str, Any]:
    """Does what `millpond evaluate` does, and returns what its --json prints.

    `source` is a run's folder or a policy's file. The config.toml beside the policy, with the keys
    of `overrides`, says where it plays, and with whom.
    """
    file = run_folder.policy_file(source)
    overrides = overrides or {}
    for key in overrides:
        if not key.startswith(("env.", "actor.")):
            raise ConfigError(f'evaluate uses only [env] and [actor], so it cannot set "{key}"')
    folder = run_folder.folder_of(file)
    config = folder / run_folder.CONFIG
    if not (config.is_file() or "env.id" in overrides):
        raise ConfigError(
            f"{folder} has no {run_folder.CONFIG} to say where {file.name} plays: "
            "give --env ID, and --set for any other key of [env]"
        )
    sections = sources.read(_as_evaluated(folder) if config.is_file() else {}, overrides)
    env = EnvSettings.parse(sections.get("env", {}), "env")
    if not env.id:
        raise ConfigError(f"{file} was trained with no environment: give --env ID to play in")
    actor = ActorSettings.parse(sections.get("actor", {}), "actor")

    # These import torch, which takes seconds.
    from millpond_actor.evaluate import Contestant
    from millpond_actor.games.evaluation import Company
    from millpond_core.policies.files.policy_file import load_policy

    learners = playing_learners(sections)
    # A further learner's folder has its name, and lies in that of the run.
    own, run = folder.resolve().name, folder.resolve().parent
    if not (own in learners[1:] and (run / run_folder.CONFIG).is_file()):
        own, run = learners[0], folder
    policy_of = saved_policies(run, learners)
    company = Company(own, learners, parse_agents(sections), against, policy_of)
    player = Contestant(
        load_policy(file), env, actor, seed, deterministic, max_steps, company=company
    )
    if video:
        player.film(video)
    is_changed = any(key.startswith("env.") and key != "env.lanes" for key in overrides)
    is_changed |= bool(sections.get("evaluation", {}).get("env"))
    return player.evaluate(episodes, None if is_changed else read_environment(folder))


def _as_evaluated(folder: Path) -> sources.Sections:
    """Returns a run's config, with the [env] of its own evaluations."""
    sections = sources.read_saved(folder)
    evaluation = EvaluationSettings.parse(sections.get("evaluation", {}), "evaluation")
    if evaluation.env:
        env = EnvSettings.parse(sections.get("env", {}), "env")
        sections["env"] = evaluation.applied_to(env).to_section()
    return sections


def describe(result: dict[str, Any]) -> str:
    """Puts the result of `evaluate` into a sentence, and a line for each entry that was logged."""
    keys = ("mean_return", "std_return", "min_return", "max_return")
    mean, deviation, low, high = (run_folder.show_return(result[key]) for key in keys)
    cut = f", of which {result['cut_episodes']} were cut short" if result["cut_episodes"] else ""
    tally = "{wins} wins, {draws} draws and {losses} losses\n" if "wins" in result else ""
    return (
        tally.format(**result)
        + (
            f"mean return {mean} (deviation {deviation}, from {low} to {high}) over "
            f"{result['episodes']} episodes of {result['mean_length']:.0f} steps on average{cut}"
        )
        + "".join(f"\n{name}: {value:.4g}" for name, value in result["info"].items())
    )
