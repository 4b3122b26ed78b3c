"""Files of every format version stay in tests/cases, and must keep opening."""

from millpond import services, sources
from millpond.config import Config
from support import ROOT

RUN = ROOT / "tests/cases/run-format-1"


def test_a_format_1_config_keeps_its_meaning():
    config = Config.parse(sources.read(RUN / "config.toml"))
    assert (config.policy.hidden, config.run.until_return) == ((8,), None)
    assert config.learners["main"].learning_rate == 0.01


def test_a_format_1_policy_still_balances_the_pole():
    assert services.evaluate(RUN, episodes=5, seed=0, deterministic=True)["mean_return"] > 400
