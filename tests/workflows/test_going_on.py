"""Starting from a saved policy, and resuming with changed settings."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from gymnasium import spaces

import millpond
from in_process import LocalRun
from millpond_core.policies.base import make_policy
from millpond_core.policies.files.policy_file import save_policy
from millpond_core.policies.files.warm_start import start_from
from millpond_core.policies.settings import ActorCriticSettings
from millpond_core.policies.spaces.supported import Spaces
from millpond_learner.algorithms.optimizer import Optimizer
from millpond_learner.saving.checkpoint import load_newest_checkpoint
from millpond_learner.settings import PPOSettings
from support import DART, ROOT, lines_of, run_command


def test_a_curriculum_goes_on_with_weights_and_normalisers_but_a_fresh_optimiser(
    darts_run, tmp_path
):
    source = shutil.copy(darts_run / "policy.safetensors", tmp_path / "first.safetensors")
    harder = (
        darts_run / "config.toml",
        "--set=env.kwargs.prize=2",
        "--set=evaluation.every_steps=none",
    )
    command = ("train", *harder, "--from", source, "--plugin", DART, "--out", tmp_path / "b")
    code, output = run_command(*command, "--steps=512")
    assert code == 0, output
    (line,) = lines_of(tmp_path / "b")
    assert line["mean_return"] > 5.5
    checkpoint = load_newest_checkpoint(tmp_path / "b")
    assert checkpoint["policy"]["return_moments.count"] == 8192 + 512
    moments = checkpoint["algorithm"]["optimizer"]["moments"]
    assert {int(steps) for *_, steps in moments.values()} == {16}

    Path(source).unlink()  # A run that is resumed goes on from its own checkpoint.
    assert run_command(*command, "--steps=1024")[0] == 0
    assert millpond.load_policy(tmp_path / "b").return_moments.count == 8192 + 1024


def test_dqn_starts_its_target_network_from_the_saved_policy_too(tmp_path):
    first = LocalRun("CartPole-v1", "dqn")
    first.train(1)
    save_policy(first.policy, tmp_path / "policy.safetensors")
    second = LocalRun("CartPole-v1", "dqn", run__start_from=str(tmp_path))
    torch.testing.assert_close(second.algorithm.state_dict()["target"], first.policy.state_dict())


@pytest.mark.parametrize(
    ("size", "keys", "fault"),
    [
        (5, {}, r"actor.0.weight is \[64, 4\] there, \[64, 5\] here"),
        (4, {"normalize_obs": True}, r"moments.mean is absent there, \[4\] here"),
        (4, {"activation": "elu"}, "policy.activation is 'tanh' there, 'elu' here"),
        (4, {"scale_actions": False}, "policy.scale_actions is True there, False here"),
    ],
)
def test_a_policy_that_does_not_fit_is_refused_with_what_differs(size, keys, fault, tmp_path):
    def policy(size, **keys):
        both = Spaces(spaces.Box(0, 1, (size,)), spaces.Discrete(2))
        return make_policy(ActorCriticSettings(**keys), both)

    save_policy(policy(4), tmp_path / "policy.safetensors")
    with pytest.raises(millpond.ConfigError, match=fault):
        start_from(policy(size, **keys), str(tmp_path))


def test_images_that_are_read_otherwise_are_refused_but_other_bounds_are_not(tmp_path):
    def policy(high, **keys):
        both = Spaces(spaces.Box(0, high, (3, 3, 3), "uint8"), spaces.Discrete(2))
        return make_policy(ActorCriticSettings(cnn_features=2, **keys), both)

    save_policy(policy(1), tmp_path / "policy.safetensors")
    start_from(policy(2), str(tmp_path))
    with pytest.raises(millpond.ConfigError, match="policy.image_scales is {'obs': 1.0} there"):
        start_from(policy(1, image_scales={"obs": 0.5}), str(tmp_path))
    with pytest.raises(millpond.ConfigError, match="policy.images is {'obs': 'hwc'} there"):
        start_from(policy(2, images={"obs": "chw"}), str(tmp_path))


def test_a_policy_of_format_1_can_be_started_from():
    saved = millpond.load_policy(ROOT / "tests/cases/run-format-1")
    fresh = make_policy(saved.settings, Spaces(saved.observation_space, saved.action_space))
    start_from(fresh, str(ROOT / "tests/cases/run-format-1"))
    torch.testing.assert_close(fresh.state_dict(), saved.state_dict())


def test_a_source_that_is_missing_is_refused_before_a_folder_is_made(tmp_path):
    with pytest.raises(millpond.ConfigError, match="not the folder of a trained run"):
        millpond.train("cartpole", start_from=tmp_path / "gone", out=tmp_path / "new")
    assert not list(tmp_path.iterdir())


def test_a_resumed_run_takes_and_logs_new_rates_and_reports_but_no_other_change(
    darts_run, tmp_path
):
    folder = shutil.copytree(darts_run, tmp_path / "run")
    changes = {
        "learners.main.learning_rate": 1e-4,
        "learners.main.decay_learning_rate": False,
        "learners.main.entropy_coef": 0.1,
        "evaluation.episodes": 2,
        "env.log_info": ["success:last"],
    }

    def resume(changes):
        config = folder / "config.toml"
        options = {"steps": 11264, "out": folder, "plugins": [DART], "in_process": True}
        return millpond.train(config, overrides=changes, **options)

    with pytest.raises(millpond.ConfigError, match=r"\(learners.main.clip was .* --from"):
        resume(changes | {"learners.main.clip": 0.3})
    resume(changes)
    last = lines_of(folder)[-1]
    assert (last["figures"]["learning_rate"], [*last["info"]]) == (1e-4, ["success:last"])
    evaluation = json.loads((folder / "evaluations.jsonl").read_text().splitlines()[-1])
    assert (evaluation["env_steps"], evaluation["episodes"]) == (11264, 2)
    log = (folder / "changes.log").read_text().splitlines()
    assert "after 8,192 steps, learners.main.learning_rate was 0.01 and is now 0.0001" in log
    assert len(log) == len(changes)


def test_the_adaptive_learning_rate_follows_the_kl_and_is_resumed():
    def optimizer(learning_rate=4e-3):
        settings = PPOSettings(learning_rate=learning_rate, desired_kl=0.01)
        return Optimizer(torch.nn.Linear(1, 1), settings)

    adaptive = optimizer()
    rates = []
    for kl in (0.006, 0.019, 0.004, 0.004, 0.004, 0.021):
        adaptive.adapt(torch.tensor(kl), 0.01)
        adaptive.schedule(progress=0.9)
        rates.append(adaptive.learning_rate.item())
    assert rates == pytest.approx([4e-3, 4e-3, 6e-3, 9e-3, 1e-2, 1e-2 / 1.5])
    for given, expected in ((4e-3, 1e-2 / 1.5), (1e-4, 1e-4)):
        resumed = optimizer(given)
        resumed.load_state_dict(adaptive.state_dict())
        assert resumed.learning_rate.item() == expected


@pytest.mark.parametrize("policy", [{}, {"policy__core": "gru"}])
def test_ppo_keeps_its_kl_near_the_one_desired(policy):
    keys = {"desired_kl": 0.002, "learning_rate": 1e-5, "minibatch_size": 32}
    keys = {f"learners__main__{key}": value for key, value in keys.items()}
    history = LocalRun("Pendulum-v1", **keys, **policy).train(12)[4:]
    assert 0.0005 < torch.tensor([metrics["kl"] for metrics in history]).median() < 0.008
    assert max(metrics["learning_rate"] for metrics in history) > 1e-4


def test_a_run_that_would_be_resumed_refuses_to_start_from_another_policy(darts_run, tmp_path):
    run = shutil.copytree(darts_run, tmp_path / "run")
    with pytest.raises(millpond.ConfigError, match="would go on from its own weights"):
        millpond.train(run / "config.toml", start_from=darts_run, out=run, plugins=[DART])


def test_returns_under_other_evaluation_settings_do_not_stand_as_the_best(darts_run, tmp_path):
    run = shutil.copytree(darts_run, tmp_path / "run")
    path = run / "evaluations.jsonl"
    earlier = [json.loads(line) | {"mean_return": 1e9} for line in path.read_text().splitlines()]
    path.write_text("".join(f"{json.dumps(line)}\n" for line in earlier))
    for steps, episodes, is_best in ((9000, 8, False), (10_000, 4, True)):
        options = {"overrides": {"evaluation.episodes": episodes}, "in_process": True}
        before = len(path.read_text().splitlines())
        millpond.train(run / "config.toml", steps=steps, out=run, plugins=[DART], **options)
        assert json.loads(path.read_text().splitlines()[before])["best"] == is_best
