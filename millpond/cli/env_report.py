"""What `millpond check-env` tries and prints."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from millpond.config import sources
from millpond.config.config import Config, parse_server
from millpond_actor.environments import open_vector, steps_as_a_whole
from millpond_actor.settings import ActorSettings, EnvSettings
from millpond_core.data.seeding import seed_globals
from millpond_core.errors import ConfigError
from millpond_core.policies.settings import POLICIES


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
        from millpond_actor.env_check import EnvCheck  # It imports torch, which takes seconds.

        report = EnvCheck(vector, policy, env.allow_obs_statistics).run(length)
    if config:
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
