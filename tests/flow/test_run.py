"""The run's one owner: what it takes, whom it tells, and what it saves."""

from dataclasses import replace

import numpy as np
import pytest

from millpond import ConfigError, ServerUnavailableError
from millpond_core.errors import PolicyTakenError
from millpond_core.system.run_info import Environment, RunInfo
from millpond_replay.run.ledger import Ledger
from millpond_replay.run.policies import PublishCall
from millpond_replay.run.run import Run

INFO = RunInfo(b"settings", "abc", b"spaces", Environment(id="Walker", lanes=4))


def running():
    run = Run(Ledger(None))
    run.update(INFO)
    return run


@pytest.mark.parametrize(
    "change",
    [
        RunInfo(fingerprint="other"),
        RunInfo(settings=b"other"),
        RunInfo(spaces=b"other"),
        RunInfo(environment=Environment(id="Runner")),
    ],
)
def test_a_change_that_is_refused_changes_nothing(change):
    run = running()
    with pytest.raises(ConfigError):
        run.update(replace(change, finished=True))
    assert run.info == INFO


def test_a_client_of_a_run_that_the_server_has_not_heard_of_is_told_to_try_again():
    with pytest.raises(ServerUnavailableError, match="waiting for the run's learner"):
        Run(Ledger(None)).update(RunInfo(fingerprint="abc"))


def test_that_client_is_told_of_the_end_if_the_learner_came_back_only_to_finish_the_run():
    run = Run(Ledger(None))
    run.update(RunInfo(finished=True))
    assert run.update(RunInfo(fingerprint="abc")).finished


def test_listeners_hear_of_each_change_and_of_nothing_else():
    run, heard = running(), []
    run.subscribe(lambda: heard.append((run.info.finished, len(run.policies.newest()))))
    run.update(INFO)
    run.policies.publish(PublishCall(), "main", b"w")
    run.update(RunInfo(finished=True))
    assert heard == [(False, 1), (True, 1)]


def test_a_name_passes_to_another_call_only_with_its_publishers_id_or_once_it_is_free():
    policies = running().policies
    broken, again, stranger = PublishCall(), PublishCall(), PublishCall()
    assert policies.publish(broken, "main", b"w", publisher_id="a", sequence=1) == 1
    with pytest.raises(PolicyTakenError):
        policies.publish(stranger, "main", b"w", publisher_id="b")
    assert policies.publish(again, "main", b"w", publisher_id="a", sequence=1) == 1
    with pytest.raises(ServerUnavailableError, match="connected again"):
        policies.publish(broken, "main", b"w", publisher_id="a", sequence=2)
    policies.end_call(again)
    assert policies.publish(stranger, "main", b"w", publisher_id="b") == 2


def test_a_saved_run_comes_back_but_for_its_settings_which_the_learner_sends_again():
    run = running()
    run.reserve_seeds(7, at_least=0)
    run.results.episodes.extend(3, np.array([1.0, np.nan, 5.0]))
    run.policies.publish(PublishCall(), "main", b"weights", after_version=41)
    restored = Run(Ledger(None))
    restored.restore(*run.save())
    assert restored.info == replace(INFO, settings=b"")
    assert (restored.results.episodes.count, restored.results.episodes.mean_return) == (3, 3.0)
    assert restored.policies.get("main")[:2] == (42, b"weights")
    assert restored.reserve_seeds(1, at_least=0) == 7
