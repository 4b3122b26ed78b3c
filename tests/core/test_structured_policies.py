"""Sets of bodies, masks, branching actions, and what only the critic sees."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.distributions import Beta, Categorical

from millpond import Branching, ConfigError, load_policy
from millpond_core.policies.base import make_policy
from millpond_core.policies.builtin.actor_critic import make_head
from millpond_core.policies.files.policy_file import save_policy
from millpond_core.policies.networks.cores import Core
from millpond_core.policies.networks.encoders import Encoder
from millpond_core.policies.settings import POLICIES, NetworkSettings
from millpond_core.policies.spaces.supported import Spaces

POINT = spaces.Box(0, 1, (2,))
ACTIONS = Branching({"wait": spaces.Discrete(3, start=1), "pass": None, "shoot": POINT})


def policy_for(observation, action, **settings):
    torch.manual_seed(0)
    both = Spaces(spaces.Dict(observation), action)
    return make_policy(POLICIES.parse(settings, "policy"), both)


@pytest.mark.parametrize(
    ("mask", "sets"), [("bodies_mask", {}), ("alive", {"bodies": "alive"})], ids=["by name", "set"]
)
def test_a_set_is_encoded_the_same_in_any_order_and_with_any_padding(mask, sets):
    torch.manual_seed(0)
    space = spaces.Dict({"bodies": spaces.Box(-9, 9, (5, 3)), mask: spaces.MultiBinary(5)})
    encoder = Encoder(space, NetworkSettings(normalize_obs=True, sets=sets))
    live = torch.arange(5) < torch.tensor([0, 1, 3, 5])[:, None]
    bodies = torch.randn(4, 5, 3)
    order = torch.tensor([3, 0, 4, 2, 1])
    spoilt = {"bodies": bodies.where(live[..., None], torch.nan)[:, order], mask: live[:, order]}
    encoder.observe(spoilt)
    torch.testing.assert_close(encoder.sets[0].moments.mean, bodies[live].mean(0))
    features = encoder(spoilt)
    torch.testing.assert_close(features, encoder({"bodies": bodies, mask: live}))
    features.sum().backward()
    assert all(weight.grad.isfinite().all() for weight in encoder.parameters())
    moved = encoder({"bodies": bodies + 1, mask: live})
    assert (moved != features).any(1).tolist() == [False, True, True, True]


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_a_core_unrolls_sequences_as_it_would_take_their_steps_one_by_one(kind):
    torch.manual_seed(0)
    core = Core(kind, inputs=3, size=4)
    features = torch.randn(6, 5, 3)
    first = torch.rand(6, 5) < 0.3
    start = {name: torch.randn(5, 4) for name in core.initial_state(5)}
    state = start
    outputs = []
    for t in range(6):
        if t > 0:
            state = {name: rows.masked_fill(first[t, :, None], 0) for name, rows in state.items()}
        output, state = core.step(features[t], state)
        outputs.append(output)
    unrolled = core.unroll(features, start, first)
    torch.testing.assert_close(unrolled, torch.stack(outputs))


def test_a_choice_outside_its_space_sets_no_feature():
    encoder = Encoder(spaces.MultiDiscrete([2, 2], start=[5, 0]), NetworkSettings())
    assert encoder(torch.tensor([[6, 2], [0, 0]])).tolist() == [[0, 1, 0, 0], [0, 0, 1, 0]]


def test_branching_actions_match_torch_distributions():
    torch.manual_seed(0)
    head = make_head(ACTIONS, 0.0)
    count = 20_000
    row = torch.tensor([0.5, -1.0, 0.0, 1.0, 50.0, 0.0, 0.0, 1.0, np.log(4), np.log(9)]).float()
    allowed = {"wait": torch.tensor([True, False, True]).expand(count, 3)}
    kinds = Categorical(logits=row[:3])
    waits = Categorical(logits=row[[3, 5]])
    mode = torch.tensor([0.0, 1.0]).sigmoid()
    concentration = torch.tensor([4, 9])
    aim = Beta(1 + concentration * mode, 1 + concentration * (1 - mode))

    action, parts = head.sample(row.expand(count, -1), False, allowed)
    waiting = action["kind"] == 0
    shooting = action["kind"] == 2
    torch.testing.assert_close(action["kind"].bincount() / count, kinds.probs, atol=0.01, rtol=0)
    torch.testing.assert_close(action["shoot"][shooting].mean(0), aim.mean, atol=0.01, rtol=0)
    assert action["wait"].unique().tolist() == [1, 3]
    assert (action["shoot"][~shooting] == 0).all()
    expected = {
        "kind": kinds.log_prob(action["kind"]),
        "wait": waits.log_prob(action["wait"] // 2).where(waiting, 0),
        "shoot": aim.log_prob(action["shoot"]).sum(1).where(shooting, 0),
    }
    torch.testing.assert_close(parts, expected)
    scored, entropy = head.score(row.expand(count, -1), action, allowed)
    torch.testing.assert_close(scored, expected)
    within = kinds.probs[0] * waits.entropy() + kinds.probs[2] * aim.entropy().sum()
    torch.testing.assert_close(entropy[0], kinds.entropy() + within)
    likeliest = head.sample(row[None], True, {"kind": torch.tensor([[False, False, True]])})[0]
    torch.testing.assert_close(likeliest["shoot"][0], mode)


@pytest.mark.parametrize(
    ("action", "settings", "allowed"),
    [
        (spaces.Discrete(5, start=2), {}, [3, 5, 6]),
        (spaces.Discrete(5, start=2), {"kind": "q-network", "epsilon": 1}, [3, 5, 6]),
        (spaces.MultiDiscrete([2, 3]), {}, [[1, 1], [1, 2]]),
    ],
)
def test_only_what_a_mask_allows_is_taken(action, settings, allowed):
    policy = policy_for({"action_mask": spaces.MultiBinary(5)}, action, **settings)
    obs = {"action_mask": torch.tensor([0, 1, 0, 1, 1]).expand(500, 5)}
    assert policy.act(obs, {})[0].unique(dim=0).tolist() == allowed
    assert policy.act(obs, {}, deterministic=True)[0][0].tolist() in allowed


@pytest.mark.parametrize("core", ["none", "gru"])
def test_what_only_the_critic_sees_reaches_only_the_value(core, tmp_path):
    entries = {"seen": POINT, "hand": POINT, "level": spaces.Discrete(2)}
    policy = policy_for(entries, ACTIONS, critic_only=["hand"], conditions=["level"], core=core)
    save_policy(policy, tmp_path / "policy.safetensors")
    policy = load_policy(tmp_path)
    assert list(policy.action_space.branches) == ["wait", "pass", "shoot"]
    obs = {"seen": torch.ones(3, 2), "hand": torch.eye(3, 2), "level": torch.zeros(3)}
    obs["hand"][1] = obs["hand"][0]
    obs["level"][1] = 1
    _, fields, state = policy.act(obs, policy.initial_state(3), deterministic=True)
    assert (len(fields["log_prob"].unique()), len(fields["value"].unique())) == (1, 3)
    assert all(len(each.unique(dim=0)) == 1 for each in state.values())
    blind = policy.act({"seen": obs["seen"]}, policy.initial_state(3), deterministic=True)[1]
    assert blind["log_prob"].equal(fields["log_prob"])
    assert "value" not in blind


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"action_mask": "legl"}, 'did you mean "legal"'),
        ({"action_mask": "seen"}, r"has shape \[2\], but Discrete\(3\) needs \[3\]"),
        ({"conditions": ["sen"]}, 'policy.conditions has "sen"'),
        ({"critic_only": ["seen", "legal"]}, "nothing to act on"),
        ({"sets": {"seen": "legal"}}, "one flag for each row"),
    ],
)
def test_an_entry_that_cannot_do_its_job_is_named(settings, reason):
    with pytest.raises(ConfigError, match=reason):
        policy_for({"seen": POINT, "legal": spaces.MultiBinary(3)}, spaces.Discrete(3), **settings)


@pytest.mark.parametrize("branches", [{}, {"kind": None}, {"aim": spaces.Box(-1, 1)}])
def test_a_branch_that_no_head_fits_is_refused(branches):
    with pytest.raises(ConfigError, match="branch"):
        Branching(branches)
