"""What `millpond check-env` tries and prints."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from millpond import sources
from millpond.config import Config
from millpond_actor.environments import open_vector
from millpond_actor.settings import ActorSettings, EnvSettings
from millpond_core.errors import ConfigError, MillpondError
from millpond_core.policies.settings import POLICIES


def try_env(target: str, overrides: Mapping[str, Any], length: int) -> dict[str, Any]:
    is_config = target in sources.presets() or target.endswith(".toml") or Path(target).is_file()
    sections = sources.read(target if is_config else {"env": {"id": target}}, overrides)
    env = EnvSettings.parse(sections.get("env", {}), "env")
    actor = ActorSettings.parse(sections.get("actor", {}), "actor")
    policy = (
        Config.parse(sections).policy
        if is_config
        else POLICIES.parse(sections.get("policy", {}), "policy")
    )
    with open_vector(env, actor) as vector:
        from millpond_actor.trial import Trial

        report = Trial(vector, policy).run(length)
    if report["abilities"]:
        report["abilities"]["render"] = _renders(env, report)
    return report


def describe(report: Mapping[str, Any]) -> str:
    version = f", version {report['version']}" if report["version"] else ""
    lines = [f"{report['id']}{version}, config hash {report['config_hash']}"]
    spec = {**report["observation"], "action": report["action"]}
    lines += [f"  {name:<{max(map(len, spec))}}  {text}" for name, text in spec.items()]
    if report["steps_per_second"]:
        lines.append(
            f"{report['steps_per_second']:,.0f} steps/s of {report['ticks_per_step']:.3g} ticks "
            + "each (lanes {lanes}, runner {runner}, workers {workers})".format(**report)
        )
    if report["episodes"]:
        mean = report["mean_return"]
        lines.append(
            f"{report['episodes']} episodes of random actions, with a mean return of {mean:.4g}"
        )
    if abilities := report["abilities"]:
        lines.append(", ".join(f"{k}: {'yes' if able else 'no'}" for k, able in abilities.items()))
    lines += [f"note: {note}" for note in report["notes"]]
    lines += [f"problem: {problem}" for problem in report["problems"]] or ["no problems found"]
    return "\n".join(lines)


def _renders(env: EnvSettings, report: dict[str, Any]) -> bool:
    """In a vector of its own, since an environment that is made to render may step more slowly."""
    try:
        with open_vector(env.model_copy(update={"lanes": 1}), to_render=True) as vector:
            vector.reset(0)
            vector.render()
    except ConfigError:
        return False
    except MillpondError as error:
        report["notes"].append(str(error))
        return False
    return True
