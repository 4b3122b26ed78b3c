"""What `millpond check-env` tries and prints."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from millpond.config import sources
from millpond.config.config import Config, parse_server
from millpond.launch.games import check_game
from millpond_actor.environments import open_vector, steps_as_a_whole
from millpond_actor.settings import ActorSettings, EnvSettings
from millpond_actor.vectors.base import Vector
from millpond_actor.vectors.multi_agent import MultiAgentVector
from millpond_core.data.seeding import seed_globals
from millpond_core.errors import ConfigError
from millpond_core.policies.settings import POLICIES, PolicySettings


def is_config(target: str) -> bool:
    """Tells whether the command's argument names a config, and not an environment."""
    return target in sources.presets() or target.endswith(".toml") or Path(target).is_file()


def try_env(target: str, overrides: Mapping[str, Any], length: int) -> dict[str, Any]:
    """Steps the environment that an id or a config names, and returns what --json prints."""
    sections = sources.read(target if is_config(target) else {"env": {"id": target}}, overrides)
    env = EnvSettings.parse(sections.get("env", {}), "env")
    actor = ActorSettings.parse(sections.get("actor", {}), "actor")
    config = Config.parse(sections) if is_config(target) else None
    policy = config.policy if config else POLICIES.parse(sections.get("policy", {}), "policy")
    seed_globals(0)
    with open_vector(env, actor, to_record=True, seed=0) as vector:
        report = _report_on(vector, config, policy, env, length)
    if config:
        check_game(config, folder=None)
        report["notes"] += filter(None, map(config.foreseen_waste, config.learners))
    chunk_bytes = env.lanes * actor.chunk_length * report["bytes_per_step"]
    if chunk_bytes > (limit := parse_server(sections).max_decoded_bytes):
        report["problems"].append(
            f"a chunk would have {chunk_bytes:,} bytes, but server.max_decoded_bytes is {limit:,}: "
            "lower env.lanes or actor.chunk_length"
        )
    if report["abilities"]:
        report["abilities"]["render"] = _renders(env, report)
    return report


def _report_on(
    vector: Vector, config: Config | None, policy: PolicySettings, env: EnvSettings, length: int
) -> dict[str, Any]:
    """Checks each kind of agent that a learner would play, and joins what there is to say."""
    # These import torch, which takes seconds.
    from millpond_actor.check_env import EnvCheck
    from millpond_actor.games.one_kind import by_kind_of_agent
    from millpond_actor.games.seating import Seating

    policies = {}
    if config and isinstance(vector, MultiAgentVector):
        seats = zip(
            vector.seats, Seating(vector, config.agents, config.playing).players, strict=True
        )
        policies = {agent.name: config.policies.get(player) for agent, player in seats}
    reports = {
        agent: EnvCheck(each, policies.get(agent) or policy, env.allow_obs_statistics).run(length)
        for agent, each in by_kind_of_agent(vector).items()
    }
    report, *others = reports.values()
    if others:
        report["observation"] = {
            f"{agent}: {name}": text
            for agent, each in reports.items()
            for name, text in each["observation"].items()
        }
        report["action"] = "; ".join(
            f"{agent}: {each['action']}" for agent, each in reports.items()
        )
        for key in ("problems", "notes"):
            report[key] = [f"{a}: {text}" for a, each in reports.items() for text in each[key]]
        if not config:
            report["notes"].append("its agents differ, so [agents] must give each kind a player")
    return report


def describe(report: Mapping[str, Any]) -> str:
    """Puts the result of `try_env` into lines for a person."""
    version = f", version {report['version']}" if report["version"] else ""
    lines = [f"{report['id']}{version}, config hash {report['config_hash']}"]
    spec = {**report["observation"], "action": report["action"]}
    lines += [f"  {name:<{max(map(len, spec))}}  {text}" for name, text in spec.items()]
    if report["steps_per_second"]:
        ticks = report["ticks_per_step"]
        lines.append(
            f"{report['steps_per_second']:,.0f} steps/s"
            + ("" if ticks == 1 else f" of {ticks:.3g} ticks each")
            + " (lanes {lanes}, runner {runner}, workers {workers})".format(**report)
        )
    if report["episodes"]:
        mean = report["mean_return"]
        lines.append(
            f"{report['episodes']} episodes of random actions, with a mean return of {mean:.4g}"
        )
    lines += [f"mean of {name}: {mean:.4g}" for name, mean in report["info"].items()]
    if abilities := report["abilities"]:
        lines.append(", ".join(f"{k}: {'yes' if able else 'no'}" for k, able in abilities.items()))
    lines += [f"note: {note}" for note in report["notes"]]
    lines += [f"problem: {problem}" for problem in report["problems"]] or ["no problems found"]
    return "\n".join(lines)


def _renders(env: EnvSettings, report: dict[str, Any]) -> bool:
    """Tries to render in a new vector, because an environment that renders may step more slowly."""
    if not steps_as_a_whole(env):
        env = env.model_copy(update={"lanes": 1})
    # Only frames are wanted. Otherwise pygame looks for a display, and complains if it has none.
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    try:
        with open_vector(env, to_render=True) as vector:
            vector.reset(0)
            vector.render()
    except ConfigError:
        return False
    except Exception as error:  # Training never renders, so no failure here is a problem.
        report["notes"].append(f"it cannot render: {error}")
        return False
    return True
