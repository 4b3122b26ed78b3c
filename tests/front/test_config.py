import re
import subprocess
import sys
import tomllib
from contextlib import nullcontext

import pytest

import millpond
from millpond import ConfigError
from millpond.config import sources
from millpond.config.config import Config, parse_tables
from millpond_replay.tables.scorers.settings import ContactSettings, EventSettings
from support import ROOT, run_command


def parse(*assignments, source="cartpole"):
    return Config.parse(sources.read(source, sources.parse_assignments(assignments)))


@pytest.mark.parametrize("preset", sources.presets())
def test_a_resolved_config_reads_back_the_same(preset):
    config = parse("learners.main.max_grad_norm=none", "env.id=Any-v0", source=preset)
    assert config.learners["main"].max_grad_norm is None
    assert Config.parse(tomllib.loads(config.to_toml())).to_toml() == config.to_toml()


def test_the_pong_preset_is_the_atari_preset_on_that_game():
    assert parse(source="pong").to_toml() == parse("env.id=Pong-v5", source="atari").to_toml()


def test_the_cartpole_preset_is_the_one_that_the_docs_measure():
    config = parse()
    ppo = config.learners["main"]
    assert (config.env.lanes, config.actor.chunk_length, config.policy.hidden) == (64, 32, (64, 64))
    assert (ppo.batch_size, ppo.epochs, ppo.minibatch_size) == (2048, 4, 512)


def test_a_file_as_windows_saves_it_gives_the_same_config(tmp_path):
    text = sources.presets()["cartpole"].replace("500_000", "5e5").replace('"path"', '"Path"')
    text = text.replace('"ppo"', '"PPO"').replace('device = "cpu"', 'device = "CPU"')
    (tmp_path / "c.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert parse(source=tmp_path / "c.toml") == parse()


def test_rewards_are_normalised_with_the_tables_discount():
    assert parse("tables.paths.gamma=0.9").policy.reward_gamma == 0.9


def test_lam_may_be_a_half_life_in_ticks():
    assert parse("tables.paths.lam={half_life=20}").tables["paths"].lam ** 20 == pytest.approx(0.5)


def test_the_server_reads_only_its_own_sections():
    assert list(parse_tables(sources.read({"policy": {"kind": "a plugin's"}}))) == ["paths"]


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"env.id": "CartPol-v1"}, 'unknown environment "CartPol-v1"; did you mean "CartPole-v1"'),
        ({"env.id": "Zzzzzz"}, "--plugin"),
        ({"env.id": "Hoper-v4", "env.backend": "envpool"}, 'did you mean "Hopper-v4"'),
        ({"run.stpes": 1}, 'unknown config key "run.stpes"; did you mean "steps"'),
        ({"learners.main.learning_rat": 1}, 'did you mean "learning_rate"'),
        ({"tables.path.gamma": 1}, 'no section "tables.path"; did you mean "paths"'),
        ({"polcy.hidden": [1]}, 'unknown config section "polcy"; did you mean "policy"'),
        ({"policy.kind": "actor_critic"}, 'did you mean "actor-critic"'),
        ({"learners.main.algorithm": "pppo"}, 'did you mean "ppo"'),
        ({"learners.main.table": "pats"}, 'did you mean "paths"'),
        ({"run.steps": "many"}, "run.steps = 'many'"),
        ({"run.steps": True}, "run.steps = True"),
        ({"run.steps.x": 1}, "not a section"),
        ({"steps": 1}, "section.key"),
        ({"tables.paths.capacity": 100}, "batch_size = 2048 is above"),
        ({"policy.critic": False}, "ppo needs policy.critic"),
        ({"tables.more.kind": "path"}, 'no learner reads table "more"'),
        ({"learners.more.algorithm": "ppo"}, "serves each step only once"),
        ({"tables.paths.kind": "windows"}, 'did you mean "window"'),
        ({"policy.core": "GRU", "learners.main.batch_size": 100}, "whole number of sequences"),
        ({"tables.paths.lam": {"half_life": 0}}, "TICKS above 0"),
        ({"actor.runner": "fibres"}, "'sequential', 'threads' or 'processes'"),
        ({"policy.kind": "q-network"}, 'ppo needs policy.kind = "actor-critic"'),
    ],
)
def test_a_wrong_config_is_one_message_before_any_process(overrides, reason, tmp_path, monkeypatch):
    monkeypatch.setattr("millpond.launch.as_processes.Supervisor", None)
    with pytest.raises(ConfigError, match=reason) as refusal:
        millpond.train("cartpole", overrides=overrides, out=tmp_path / "run")
    assert "\n" not in str(refusal.value)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("preset", "assignments", "reason"),
    [
        ("cartpole-impala", ["actor.chunk_length=5"], "not a whole number of sequences"),
        ("cartpole-impala", ["policy.core=gru"], "cannot train a policy with a core"),
        ("cartpole-dqn", ["tables.windows.tolerance=50"], "raise the tolerance to 64"),
        ("ant-world-model", ["learners.main.table=windows"], 'no learner reads table "paths"'),
        ("ant-world-model", ["tables.windows.shares={event=0.7,rare=0.7}"], "add up to 1.4"),
        (
            "ant-world-model",
            ["tables.windows.scorer.force=x"],
            'scorer.force"; did you mean "forces"',
        ),
    ],
)
def test_sections_that_do_not_fit_together_are_refused(preset, assignments, reason):
    with pytest.raises(ConfigError, match=reason):
        parse(*assignments, source=preset)


def test_an_algorithm_brings_its_kind_of_policy_and_needs_its_kind_of_table():
    config = {"env": {"id": "x"}, "learners": {"main": {"algorithm": "dqn", "table": "t"}}}
    assert parse(source=config | {"tables": {"t": {"kind": "window"}}}).policy.kind == "q-network"
    with pytest.raises(ConfigError, match='dqn needs tables.t.kind = "window"'):
        parse(source=config | {"tables": {"t": {}}})


def test_unreadable_sources_are_named(tmp_path):
    (tmp_path / "c.toml").write_text("[run]\nsteps = = 1\n")
    with pytest.raises(ConfigError, match="c.toml is not valid TOML.*line 2"):
        parse(source=tmp_path / "c.toml")
    with pytest.raises(ConfigError, match='did you mean "cartpole"'):
        parse(source="cartpol")
    with pytest.raises(ConfigError, match="neither a module nor"):
        millpond.train("cartpole", plugins=["no_such_plugin"])


def test_an_earlier_runs_results_are_never_overwritten(tmp_path):
    (tmp_path / "policy.safetensors").write_text("precious")
    with pytest.raises(ConfigError, match="another run"):
        millpond.train("cartpole", out=tmp_path)


@pytest.mark.parametrize(
    ("flags", "variables", "winner"),
    [
        ([], {"MILLPOND_STEPS": "-1"}, -1),
        (["--steps=-2"], {"MILLPOND_STEPS": "-1"}, -2),
        (["--set=run.steps=-3"], {"MILLPOND_STEPS": "-1"}, -3),
        (["--steps=-2"], {"MILLPOND_SET": "run.seed=1 run.steps=-4"}, -2),
    ],
)
def test_flags_beat_variables_which_beat_the_file(flags, variables, winner):
    code, output = run_command(
        "train", *flags, variables=variables | {"MILLPOND_CONFIG": "pendulum"}
    )
    assert (code, output.split(": ")[1]) == (2, f"run.steps = {winner}")


def test_help_and_config_errors_do_not_import_torch():
    program = """
import contextlib, sys
from millpond.cli import app
for words in ("--help", "train --help", "actor --help", "presets", "train cartpole --env Nope"):
    with contextlib.suppress(Exception, SystemExit):
        app(words.split())
sys.exit("torch" in sys.modules or "gymnasium" not in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, "--until-return" in done.stdout) == (0, True)


def test_every_public_name_resolves():
    names = {name: getattr(millpond, name).__name__ for name in millpond.__all__}
    assert names == {name: name for name in millpond.__all__} | {"Scheduled": "Annotated"}


def test_the_manual_names_every_config_key_and_public_name():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    keys = set(millpond.__all__)
    for preset in sources.presets():
        config = parse("env.id=Any-v0", source=preset)
        parts = [config.run, config.env, config.actor, config.policy, config.server]
        parts.append(config.evaluation)
        for part in (*parts, *config.tables.values(), *config.learners.values()):
            keys.update(part.to_section())
    keys.update(ContactSettings.model_fields, EventSettings.model_fields)
    assert [key for key in keys if not re.search(rf"[`.]{key}\b", manual)] == []


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("run.seed=0", 8),
        ("learners.main.gradient_steps=12", 6),
        ("learners.main.gradient_steps=11", 1),
        ("learners.main.batch_size=512", 2),
        ("tables.windows.tolerance=64", 1),
    ],
)
def test_batches_per_fetch_gives_way_to_the_other_keys(assignment, expected, tmp_path):
    job = parse(assignment, source="cartpole-dqn").job("main", tmp_path)
    assert job.learner.batches_per_fetch == expected


@pytest.mark.parametrize(
    ("recent", "share", "cure"),
    [
        ({"min_size": 10_000}, 0.5, "lower tables.recent.min_size to 2,512 or less"),
        ({"min_size": 2512}, 0.5, None),
        ({"min_size": 2000, "samples_per_insert": 4}, 0.25, "for only one of them"),
        ({"min_size": 2000, "samples_per_insert": 2}, 0.5, "for only one of them"),
        ({"min_size": 2000, "samples_per_insert": 4}, 0.5, None),
    ],
)
def test_a_mix_whose_limiters_would_block_each_other_is_refused(recent, share, cure):
    sections = sources.read("cartpole-dqn", {"learners.main.mix": {"recent": share}})
    sections["tables"]["windows"] |= {"min_size": 2000, "samples_per_insert": 4, "tolerance": 2048}
    sections["tables"]["recent"] = {"kind": "window", "window": 3, **recent}
    with pytest.raises(ConfigError, match=cure) if cure else nullcontext():
        assert Config.parse(sections).learners["main"].mix == {"recent": share}
