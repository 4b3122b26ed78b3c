"""A new run refuses a key that its user gives in vain."""

import pytest

from millpond.config.sources import presets
from millpond.launch.resuming import read_config
from millpond_core.errors import ConfigError

SIZED = {"env": {"id": "CartPole-v1"}, "policy": {"core_size": 8}}


@pytest.mark.parametrize(
    ("preset", "overrides", "switch"),
    [
        ("cartpole", {"policy.core_size": 8}, "policy.core"),
        ("cartpole-dqn", {"policy.core_size": 8}, "policy.core"),
        ("cartpole-dqn", {"policy.reward_gamma": 0.9}, "policy.normalize_reward"),
        ("pong", {"policy.blocks": True}, "policy.hidden"),
        (
            "ppo",
            {"policy.normalize_images": True, "policy.encoder": "mlp", "env.id": "A"},
            "policy.encoder",
        ),
        ("cartpole", {"evaluation.episodes": 3}, "evaluation.every_steps"),
        (
            "cartpole-reinforce",
            {"learners.main.value_steps": 2, "policy.critic": False},
            "policy.critic",
        ),
    ],
)
def test_an_override_with_no_effect_is_refused(preset, overrides, switch):
    with pytest.raises(ConfigError, match=f"{next(iter(overrides))} has no .* unless {switch} is"):
        read_config(preset, overrides, None)


def test_a_file_is_refused_until_it_has_the_feature():
    with pytest.raises(ConfigError, match="core_size has no effect"):
        read_config(SIZED, {}, None)
    assert read_config(SIZED, {"policy.core": "gru"}, None).policy.core_size == 8


def test_an_override_may_turn_a_feature_off():
    own = SIZED | {"policy": {"core": "gru", "core_size": 8}}
    for source in (own, "cartpole-memory"):
        assert read_config(source, {"policy.core": "none"}, None).policy.core is None


@pytest.mark.parametrize("name", presets())
def test_a_preset_its_copy_and_its_saved_config_are_taken(name, tmp_path):
    overrides = {"env.id": "CartPole-v1"}
    config = read_config(name, overrides, None)
    for text in (presets()[name], config.to_toml()):
        (tmp_path / "mine.toml").write_text(text)
        assert read_config(tmp_path / "mine.toml", overrides, None).policy == config.policy


def test_a_stored_run_resumes_with_such_a_key(tmp_path):
    stored = read_config(SIZED, {}, None, may_be_new=False)
    (tmp_path / "config.toml").write_text(stored.to_toml())
    (tmp_path / "checkpoint.safetensors").touch()
    assert read_config(SIZED, {}, tmp_path).policy.core_size == 8
