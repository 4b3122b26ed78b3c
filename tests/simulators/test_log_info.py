"""The key env.log_info, from an environment's step to the server's means."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import millpond
from in_process import LocalRun, Scripted, registered
from millpond.cli import env_report
from millpond_actor.vectors.info_log import means
from millpond_core.system.run_info import Total
from support import chunk, scrape


def telling():
    """An episode has four steps. Its last one says whether the episode's number is odd."""

    def step(env, _):
        is_last = env.steps == 4
        info = {"step": env.steps, "joints": {"torque": [1, 3], "name": "knee"}, "gap": np.nan}
        info |= {"success": env.played % 8 == 0} if is_last else {}
        return np.zeros(1, np.float32), 0, is_last, False, info

    box = spaces.Box(0, 1, (1,))
    return Scripted(box, spaces.Discrete(2), lambda _: np.zeros(1, np.float32), step)


def in_a_vector(mode):
    return registered(lambda n: SyncVectorEnv([telling] * n, autoreset_mode=mode), vector=True)


@pytest.mark.parametrize("name", [registered(telling), *map(in_a_vector, AutoresetMode)])
def test_each_entry_is_averaged_over_the_steps_that_have_it(name):
    names = ["step", "step:last", "success", "joints", "gap", "sucess"]
    run = LocalRun(name, env__log_info=names)
    for _ in range(5):  # That is a whole number of pairs of episodes, with or without reset steps.
        columns = run.collect()
    log = run.vector.info_log
    assert means(log.take()) == {"joints.torque": 2, "step": 2.5, "step:last": 4, "success": 0.5}
    assert "step" not in columns
    assert log.describe_missing() == [
        'env.log_info has "sucess", but no info has had it so far; did you mean "success"?'
    ]


def test_an_entry_that_is_no_number_is_refused():
    with pytest.raises(millpond.ConfigError, match='"joints.name", which is not a number'):
        LocalRun(registered(telling), env__log_info=["joints.name"]).collect()


def test_the_server_averages_the_newest_hundred_samples_and_keeps_few_names(serve):
    client = serve()

    def write(writer, totals):
        writer.write_with_totals(chunk(1), None, totals)
        writer.flush()
        return client.status()["info"]

    def open_writer():
        return client.actor_writer(
            "main", ["paths"], lanes=None, chunk_length=1, env_failures=0, asks_early=False
        )

    with open_writer() as first, open_writer() as second:
        assert write(first, {"success": Total(0, 60), "odd": Total(np.inf, 1)}) == {"success": 0}
        assert write(second, {"success": Total(20, 20)}) == {"success": 0.25}
        assert write(first, {"success": Total(40, 80)}) == {"success": 0.6}
        assert scrape(client.server.metrics_address)["millpond_info", "success"] == 0.6
        assert len(write(first, {str(n): Total(1, 1) for n in range(2000)})) == 1024


def test_check_env_notes_an_action_mask_that_is_only_in_info():
    report = env_report.try_env("Taxi-v4", {"env.lanes": 1}, 3)
    assert 'info has "action_mask"' in str(report["notes"])
