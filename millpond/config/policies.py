"""The policy of each learner: the section [policy], with the changes of its key `policy`."""

from collections.abc import Mapping
from typing import Any

from millpond.config.games import parse_agents
from millpond.config.sources import Sections
from millpond_core.errors import ConfigError
from millpond_core.policies.settings import POLICIES, PolicySettings, QNetworkSettings
from millpond_core.system.settings import MAIN
from millpond_learner.settings import ALGORITHMS, DQNSettings, LearnerSettings
from millpond_replay.tables.settings import TableSettings

_BUILT_IN_POLICIES = ("actor-critic", "dynamics", "q-network", "squashed-gaussian")


def parse_learner(values: Mapping[str, Any], section: str) -> LearnerSettings:
    """Reads a [learners.NAME] section, but for its changes to [policy]."""
    own = {k: v for k, v in values.items() if not (k == "policy" and isinstance(v, Mapping))}
    return ALGORITHMS.parse(own, section)


def parse_policies(
    sections: Sections,
    playing: list[str],
    owners: Mapping[str, str],
    tables: Mapping[str, TableSettings],
    learners: Mapping[str, LearnerSettings],
) -> dict[str, PolicySettings]:
    """Returns each learner's policy. One that does not play has that whose steps it reads."""
    shared = sections.get("policy", {})
    if not isinstance(shared, Mapping):
        raise ConfigError(f"policy must be a section of keys, not {shared!r}")
    policies: dict[str, PolicySettings] = {}
    for name in [*playing, *(each for each in learners if each not in playing)]:
        learner, changes = learners[name], sections["learners"][name].get("policy")
        changes = changes if isinstance(changes, Mapping) else {}
        if name not in playing and (agents := parse_agents(sections)):
            acting = policies[owners[learner.table]]
            if changes or _needs_another_kind(learner, acting):
                raise ConfigError(
                    f"learners.{name} has a policy of its own, but [agents] gives it no agent, and "
                    f"names only {', '.join(dict.fromkeys(agents.values()))}: name it there, or "
                    "leave it and its table out"
                )
        if name not in playing and changes:
            raise ConfigError(
                f"learners.{name}.policy is for a learner that plays: name it in [agents], or "
                "leave that key out"
            )
        if name not in playing:
            policies[name] = policies[owners[learner.table]]
            continue
        values = shared if name == MAIN else _inherited(shared, changes, learner, policies[MAIN])
        section = "policy" if name == MAIN else f"learners.{name}.policy"
        policy = _parse({**values, **changes}, section, learner, tables[learner.table])
        policies[name] = _with_bins_of(policy, name, learner)
    return policies


def check_policy_fits(policy: PolicySettings, learner: LearnerSettings) -> None:
    """Refuses a policy that the learner's algorithm cannot train."""
    if _needs_another_kind(learner, policy):
        raise ConfigError(f'{learner.algorithm} needs policy.kind = "{learner.policy_kind}"')
    if own_class := POLICIES.registered(policy.kind):
        _check_methods(own_class, policy.kind, learner)


def _needs_another_kind(learner: LearnerSettings, policy: PolicySettings) -> bool:
    return policy.kind in _BUILT_IN_POLICIES and learner.policy_kind not in (None, policy.kind)


def _inherited(
    shared: Mapping[str, Any],
    changes: Mapping[str, Any],
    learner: LearnerSettings,
    main: PolicySettings,
) -> Mapping[str, Any]:
    """Returns the keys of [policy] that a further learner's kind of policy has too."""
    usual = learner.policy_kind if main.kind in _BUILT_IN_POLICIES else None
    kind = changes.get("kind", usual or main.kind)
    known = POLICIES.settings_of(str(kind)).model_fields
    return {k: v for k, v in shared.items() if k in known and k != "value_bins"} | {"kind": kind}


def _parse(
    values: Mapping[str, Any], section: str, learner: LearnerSettings, table: TableSettings
) -> PolicySettings:
    """Reads a policy's keys. Its kind and discount default to those that go with its learner."""
    if learner.policy_kind:
        values = {"kind": learner.policy_kind, **values}
    policy = POLICIES.parse(values, section)
    if "reward_gamma" in policy.model_fields_set:
        return policy
    gamma = getattr(table, "gamma", getattr(learner, "gamma", policy.reward_gamma))
    return policy.model_copy(update={"reward_gamma": gamma})


def _with_bins_of(policy: PolicySettings, name: str, learner: LearnerSettings) -> PolicySettings:
    """Gives DQN's network the learner's `value_bins`, since actors and its file need them too."""
    if not (isinstance(learner, DQNSettings) and isinstance(policy, QNetworkSettings)):
        return policy
    if policy.value_bins not in (None, learner.value_bins):
        raise ConfigError(f"leave policy.value_bins out, and set learners.{name}.value_bins")
    return policy.model_copy(update={"value_bins": learner.value_bins})


def _check_methods(policy_class: type, kind: str, learner: LearnerSettings) -> None:
    """Refuses a user's policy that lacks a method which its algorithm calls."""
    from millpond_core.policies.base import Policy  # The user's plugin has imported torch.

    for method in learner.policy_methods:
        if getattr(policy_class, method, None) is getattr(Policy, method, None):
            needed = " and ".join(f"{each}()" for each in learner.policy_methods)
            raise ConfigError(
                f'{learner.algorithm} needs a policy with {needed}, but "{kind}" does not define '
                f"{method}(): define it, or choose another algorithm"
            )
