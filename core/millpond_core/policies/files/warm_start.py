"""Starts a new policy from the weights and the normalisers of a saved one."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from millpond_core.errors import ConfigError
from millpond_core.policies.base import Policy
from millpond_core.policies.builtin.actor_critic import ActorCritic
from millpond_core.policies.builtin.squashed_gaussian import SquashedGaussian
from millpond_core.policies.files.policy_file import read_policy
from millpond_core.policies.networks.heads import Gaussian
from millpond_core.policies.settings import IMAGE_KEYS
from millpond_core.policies.spaces.entries import SafetyClip
from millpond_core.policies.spaces.supported import Spaces

log = logging.getLogger("millpond")

# With another value of one of these, the same weights would compute something else.
_KEYS_THAT_GIVE_WEIGHTS_THEIR_MEANING = (
    *("kind", "activation", "norm", "blocks", "scale_actions", "sets"),
    *("critic_only", "conditions", "encoder_kwargs"),
)
_MOST_TENSORS_LISTED = 12


def start_from(policy: Policy, source: str) -> None:
    """Loads a policy's file, or that of a run's folder, into `policy`.

    Raises:
        ConfigError: The saved policy has other tensors, or settings that change their meaning.
    """
    saved = read_policy(source)
    weights = dict(saved.weights)
    is_a_clone = isinstance(policy, ActorCritic) and policy.has_untrained_critic(weights)
    if is_a_clone or isinstance(policy, SquashedGaussian):
        # Only a trained critic depends on the rewards' scale, so this run may have its own.
        weights = _of_rewards(policy.state_dict()) | weights
    faults = list(_differing_tensors(weights, policy.state_dict()))
    if (hidden := len(faults) - _MOST_TENSORS_LISTED) > 0:
        faults[_MOST_TENSORS_LISTED:] = [f"and {hidden} more tensors"]
    settings = policy.settings.to_section()
    ours = Spaces(policy.observation_space, policy.action_space)
    has_same_spaces = ours.match(saved.spaces)
    telling = [*_KEYS_THAT_GIVE_WEIGHTS_THEIR_MEANING]
    # Other spaces may have other names and bounds, so then only the layouts that both have count.
    there, here = (section.get("images", {}) for section in (saved.section, settings))
    if has_same_spaces or any(there[name] != here[name] for name in there.keys() & here.keys()):
        telling += IMAGE_KEYS
    changed = [key for key in settings if saved.section.get(key, settings[key]) != settings[key]]
    explaining = [key for key in changed if faults or key in telling]
    faults += [
        f"policy.{k} is {saved.section[k]!r} there, {settings[k]!r} here" for k in explaining
    ]
    if isinstance(saved.spaces.action, SafetyClip) != isinstance(ours.action, SafetyClip):
        actions = f"the actions are {saved.spaces.action} there, {ours.action} here"
        faults.append(f"{actions}: env.clip_as_range decides that")
    if faults:
        heading = f"cannot start from {source}, whose policy does not fit this run's:"
        cure = "Give this run the same [policy] section, and an environment with the same spaces."
        raise ConfigError("\n  ".join([heading, *faults]) + f"\n{cure}")
    policy.load_state_dict(weights)
    # A clone's noise is only the error of its fit, which is too little to learn from.
    if is_a_clone or "initial_log_std" in changed:
        for head in (each for each in policy.modules() if isinstance(each, Gaussian)):
            head.log_std.data.fill_(settings["initial_log_std"])
            log.info("exploring anew from policy.initial_log_std, and not as %s did", source)
    if not has_same_spaces:
        log.warning("%s was trained on %s, but this run has %s", source, saved.spaces, ours)
    log.info("starting from the weights and normalisers of %s", source)


def _of_rewards(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: each for name, each in weights.items() if name.startswith("return_moments.")}


def _differing_tensors(saved: Mapping[str, Tensor], ours: Mapping[str, Any]) -> Iterator[str]:
    for name in sorted(saved.keys() | ours.keys()):
        there, here = (
            list(each[name].shape) if name in each else "absent" for each in (saved, ours)
        )
        if there != here:
            yield f"{name} is {there} there, {here} here"
