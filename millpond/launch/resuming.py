"""The config that a run goes on with, whatever has become of its preset and of the defaults."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from millpond.config import sources
from millpond.config.config import Config
from millpond.config.sources import Sections, Source
from millpond.config.unused_keys import refuse_unused_keys
from millpond_core.errors import ConfigError, MillpondError
from millpond_core.policies.settings import IMAGE_KEYS, POLICIES, NetworkSettings
from millpond_core.system.run_folder import CONFIG, METRICS, has_checkpoint, policy_file, read_lines
from millpond_core.system.settings import MAIN
from millpond_learner.settings import ALGORITHMS

FREE_KEYS = re.compile(
    r"run\.(steps|until_return|actors|ranks)|actor\.(?!chunk_length).*|server\..*"
    r"|(tables|learners)\.[^.]+\."
    r"(device|compress|threads|compile|precision|prefetch|checkpoint_seconds|lease_seconds)"
)
"""These keys may change when a run is resumed. They set its length, its hardware and its limits."""

LOGGED_KEYS = re.compile(
    r"evaluation\..*|self_play\.(past|every_steps|pool)|env\.log_info|run\.trackers"
)
"""These may change too, as may each learner's `may_change`. Such a change is logged."""

_ALGORITHM = f"learners.{MAIN}.algorithm"

log = logging.getLogger("millpond")


def read_config(
    source: Source, overrides: Mapping[str, Any], out: str | Path | None, *, may_be_new: bool = True
) -> Config:
    """Returns the config that a command runs with. If `out` holds a run, it is to resume that one.

    `open_run_folder` then checks that nothing has changed which may not. A further rank, which
    cannot tell a new run from a resumed one without the folder, gives `may_be_new=False`.
    """
    if out is None or not has_checkpoint(Path(out)):
        config = Config.parse(sources.read(source, overrides))
        if may_be_new:
            refuse_unused_keys(config, source, overrides)
        return _with_exploration_of_source(config)
    saved = saved_config(Path(out))
    config = Config.parse(_resumed(source, overrides, saved.to_sections()))
    if config.run.start_from not in (None, saved.run.start_from):
        raise ConfigError(
            f"{out} holds a run already, which would go on from its own weights and not from "
            f"{config.run.start_from}: choose another --out, or leave --from out"
        )
    run = config.run.model_copy(update={"start_from": saved.run.start_from})
    return replace(config, run=run, saved_fingerprint=saved.fingerprint)


def read_for_server(
    source: Source, overrides: Mapping[str, Any], out: Path, own_folder: Path
) -> Sections:
    """Does what `read_config` does for a server, which may lack the plugins that a config needs.

    A server that does not share its learner's folder has no config.toml. Its newest snapshot, in
    `own_folder`, then stands in for a preset's tables.
    """
    if has_checkpoint(out):
        with suppress(ConfigError):  # The learner reports a config.toml that cannot be read.
            return _resumed(source, overrides, sources.read_saved(out))
    if not sources.is_preset(source):
        return sources.read(source, overrides)

    from millpond.snapshots import saved_tables  # It imports torch.

    preset = sources.read(source)
    env_id, tables = saved_tables(own_folder)
    if env_id and env_id == sources.value_of(preset, overrides, "env.id"):
        for name in preset["tables"].keys() & tables.keys():
            table = preset["tables"][name]
            if table.get("kind") == tables[name]["kind"]:
                table |= _fixed(tables[name], f"tables.{name}")
    return sources.read(preset, overrides)


def saved_config(folder: Path) -> Config:
    """Returns a run's config. Keys that have been added since it was saved get their defaults."""
    try:
        sections = sources.read_saved(folder)
        config = Config.parse(sections)
    except ConfigError as error:
        raise ConfigError(
            f"cannot resume the run in {folder}, because its {CONFIG} cannot be used: {error}\n"
            "If that file is damaged, put the config that the run was started with in its place."
        ) from None
    return replace(config, saved_fingerprint=str(sections.get("fingerprint", "")))


def with_saved_architecture(config: Config, folder: Path, name: str = MAIN) -> Config:
    """Returns the config with how a learner's policy reads its images, if `folder` has one."""
    policy = config.policies[name]
    if not (isinstance(policy, NetworkSettings) and has_checkpoint(folder)):
        return config

    from millpond_core.policies.files.policy_file import read_policy  # It imports torch.

    try:
        saved = read_policy(folder).section
    except MillpondError:
        if any(read_lines(folder / METRICS)):  # A run saves no policy before its first update.
            log.warning("%s has no sound policy, so how to read any images is guessed anew", folder)
        return config
    section = policy.to_section() | {key: saved[key] for key in IMAGE_KEYS if key in saved}
    return config.with_policy(name, POLICIES.parse(section, "policy"))


def _with_exploration_of_source(config: Config) -> Config:
    """Gives a warm start its source's `initial_log_std`, unless the config has one of its own.

    One that differs from the source's replaces what the policy has learnt.
    """
    key, policy = "initial_log_std", config.policy
    if not (config.run.start_from and hasattr(policy, key)) or key in policy.model_fields_set:
        return config

    from millpond_core.policies.files.policy_file import read_policy  # It imports torch.

    saved = read_policy(policy_file(config.run.start_from)).section
    exploration = {key: saved.get(key, getattr(policy, key))}
    return config.with_policy(MAIN, policy.model_copy(update=exploration))


def _resumed(source: Source, overrides: Mapping[str, Any], saved: Sections) -> Sections:
    """Returns the sections with which to go on with the run whose config is `saved`.

    That config stands in for a preset. Any other source counts, but takes from it the keys that it
    leaves out, since their defaults may have changed.
    """
    given = sources.read(source)
    env_id = sources.value_of(given, overrides, "env.id")
    algorithm = sources.value_of(given, overrides, _ALGORITHM) or ALGORITHMS.default
    if env_id not in (None, sources.value_of(saved, {}, "env.id")) or algorithm != sources.value_of(
        saved, {}, _ALGORITHM
    ):
        return sources.read(given, overrides)  # It is for another run, and will be refused as such.
    if sources.is_preset(source):
        # A run that has reached its return must go on when it is merely given more steps.
        until_return = sources.value_of(given, {}, "run.until_return")
        return sources.read(saved, {"run.until_return": until_return, **overrides})
    sections = sources.read(given, overrides)
    for name in ("run", "env", "actor", "policy"):
        _fill(sections.setdefault(name, {}), saved.get(name), name)
    for group in ("tables", "learners"):
        if isinstance(sections[group], Mapping) and isinstance(saved[group], Mapping):
            for name, section in sections[group].items():
                _fill(section, saved[group].get(name), f"{group}.{name}")
    return sections


def _fill(section: Any, saved: Any, name: str) -> None:
    """Gives a section the saved keys that it lacks, unless it is of another kind."""
    if not (isinstance(section, dict) and isinstance(saved, Mapping)):
        return
    if all(section[key] == saved.get(key) for key in section.keys() & {"kind", "algorithm"}):
        section |= _fixed(saved, name) | section


def _fixed(section: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Returns the keys of a section that belong to its run, and not to one command."""
    return {
        key: value
        for key, value in section.items()
        if not any(each.fullmatch(f"{name}.{key}") for each in (FREE_KEYS, LOGGED_KEYS))
    }
