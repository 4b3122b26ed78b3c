import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import millpond
from millpond import Client, ConfigError, MillpondError, Server, ServerUnavailableError, WindowTable
from millpond import PathTable as Table
from millpond_core.wire import codec
from support import WEIGHTS, chunk, eventually, table_status


def step(number, lanes=2):
    return {name: column[0] for name, column in chunk(1, lanes, start=number * lanes).items()}


def test_append_sends_chunks_of_chunk_length_and_the_rest_on_close(serve):
    client = serve(gamma=1, lam=1)
    with client.writer("paths", chunk_length=3) as writer:
        for number in range(5):
            writer.append(step(number, lanes=1))
    assert next(client.sample("paths", 5)).info.returns.tolist() == [3, 2, 1, 2, 1]


def test_both_writing_calls_copy_their_input(serve):
    client, obs, state = serve(), np.zeros((1, 1, 2)), np.zeros((1, 1))
    with client.writer("paths") as writer:
        for number in range(4):
            obs[:], state[:] = number, number
            if number < 2:
                writer.write(chunk(1, obs=obs, next_obs=obs), state=state)
            else:
                writer.append(step(0, 1) | {"obs": obs[0], "next_obs": obs[0]}, state=state)
        obs[:] = -1
    batch = next(client.sample("paths", length=2))
    assert batch["obs"][..., 0].T[batch.info.mask.T].tolist() == [0, 1, 2, 3]
    assert batch["next_obs"].equal(batch["obs"])
    assert batch.info.state.tolist() == [[0], [1], [2]]


def test_appended_steps_keep_the_version_that_acted(serve):
    client = serve()
    with client.writer("paths") as writer:
        writer.append(step(0, 1))
        client.publish(WEIGHTS)
        writer.next_policy()
        writer.append(step(1, 1))
        writer.append(step(2, 1), version=9)
    assert next(client.sample("paths", 3)).info.version.tolist() == [-1, 1, 9]


def test_a_bad_step_is_refused_and_the_steps_before_it_are_kept(serve):
    client = serve()
    with client.writer("paths") as writer:
        writer.append(step(0))
        with pytest.raises(MillpondError, match='"id"'):
            writer.append(step(1) | {"id": np.zeros(2)})
        writer.append(step(1))
    assert next(client.sample("paths", 4))["id"].tolist() == [0, 1, 2, 3]  # The paths are cut.


def test_an_append_that_times_out_can_be_made_again_and_is_stored_once(serve):
    client = serve(capacity=1)
    writer = client.writer("paths", chunk_length=1, timeout=1)
    for number in range(49):  # one in the table, and a full window behind it
        writer.append(step(number, 1))
    with pytest.raises(TimeoutError, match="no room"):
        writer.append(step(49, 1))
    batches = client.sample("paths", 1)
    seen = [next(batches)["id"].item() for _ in range(49)]
    for number in (49, 50):
        writer.append(step(number, 1))
    assert seen + [next(batches)["id"].item() for _ in range(2)] == list(range(51))


def test_closing_raises_a_refusal_and_still_delivers_what_came_after_it(serve):
    client = serve(capacity=4)
    writer = client.writer("paths")
    writer.write(chunk(1))
    writer.write(chunk(5))
    writer.append(step(1, 1))
    with pytest.raises(MillpondError, match="capacity of 4"):
        writer.close()
    assert next(client.sample("paths"))["id"].tolist() == [0, 1]


def test_closing_the_client_flushes_its_writers(serve):
    ours = serve()
    with Client(ours.server.address) as client:
        client.writer("paths").append(step(0))
    assert table_status(ours)["inserted_steps"] == 2


def test_fields_selects_by_name_or_prefix(serve):
    client, zeros = serve(), np.zeros((2, 1))
    with client.writer("paths") as writer:
        writer.write(chunk(2, obs={"a": zeros, "b": zeros}, arm={"x": zeros, "y": zeros}))
    with pytest.raises(MillpondError, match='no field "obs.c"'):
        client.sample("paths", 2, fields=["obs.c"])
    batch = next(client.sample("paths", 2, fields=["obs.b", "arm"]))
    assert {name: list(batch[name]) for name in batch} == {"obs": ["b"], "arm": ["x", "y"]}


def test_chunks_batches_and_policies_beyond_grpcs_message_limit_arrive(serve):
    client = serve()
    frames = np.random.default_rng(0).integers(0, 256, (6, 1, 3 << 20), np.uint8)
    tied = torch.rand(3 << 20)
    client.publish({"a": tied, "b": tied, "half": tied[:4].bfloat16()})
    with client.writer("paths") as writer:
        version, weights = writer.next_policy()
        writer.write(chunk(6, frames=frames))
    assert version == 1
    assert weights["a"].equal(tied)
    assert weights["b"].equal(tied)
    assert np.array_equal(next(client.sample("paths", 6))["frames"], frames[:, 0])


def test_a_watcher_moves_to_the_newest_version_until_the_run_finishes(serve):
    client = serve()
    assert [client.publish({"w": torch.tensor(n)}) for n in (10, 20)] == [1, 2]
    assert client.publish(WEIGHTS, name="other") == 1
    watch = client.watch()
    assert next(watch) == (2, {"w": 20})
    client.publish({"w": torch.tensor(30)})
    client.finish()
    assert list(watch) == [(3, {"w": 30})]


def test_a_policy_has_one_publisher_at_a_time(serve):
    second = serve()
    with Client(second.server.address) as first:
        first.publish(WEIGHTS)
        with pytest.raises(MillpondError, match="another publisher"):
            second.publish(WEIGHTS)
        assert first.publish(WEIGHTS) == 2
    assert second.publish(WEIGHTS) == 3


def test_finishing_releases_writers_and_lets_samplers_drain(serve):
    client, answers = serve(), []
    writer = client.writer("paths")
    writer.write(chunk(5))
    waiting = threading.Thread(target=lambda: answers.append(writer.next_policy()))
    waiting.start()
    eventually(lambda: client.status()["waiting_actors"])
    client.finish()
    waiting.join()
    assert answers == [None]
    assert [batch["id"].tolist() for batch in client.sample("paths", 2)] == [[0, 1], [2, 3]]


def test_timeouts_say_which_table_waits_for_what_and_lose_nothing(serve):
    client = serve()
    writer, batches = client.writer("paths", timeout=0.2), client.sample("paths", 4, timeout=0.2)
    with pytest.raises(TimeoutError, match='"paths" is waiting for a first policy "main"'):
        writer.next_policy()
    writer.write(chunk(3))
    eventually(lambda: table_status(client)["ready_steps"] == 3)
    with pytest.raises(TimeoutError, match='"paths" is waiting for 4 steps; it has 3 steps ready'):
        next(batches)
    writer.write(chunk(1, start=3))
    eventually(lambda: table_status(client)["inserted_steps"] == 4)
    assert next(batches)["id"].tolist() == [0, 1, 2, 3]


def test_a_server_that_goes_away_is_an_error_and_not_an_end():
    with (
        Server([Table("paths")], "127.0.0.1:0") as server,
        Client(server.address, reconnect_timeout=0.5) as client,
    ):
        batches = client.sample("paths", 1)
        server.close()
        with pytest.raises(ServerUnavailableError, match=f"after 0.5 s .*{server.address}"):
            next(batches)
    with pytest.raises(ServerUnavailableError, match="no replay server answered"):
        Client(server.address, connect_timeout=0)


@pytest.mark.parametrize("address", ["", ":7420", "localhost:x", "localhost:70000", "::1"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(ConfigError, match="HOST:PORT"):
        Client(address)


def test_the_writer_and_the_sampler_have_public_types(serve):
    client = serve()
    assert type(client.writer("paths")) is millpond.Writer
    assert isinstance(client.sample("paths", 1), millpond.Sampler)


def test_writing_and_asking_for_the_status_do_not_import_torch(serve):
    client = serve()
    program = f"""
import sys, millpond, numpy as np
with millpond.Client({client.server.address!r}) as client:
    with client.writer("paths") as writer:
        writer.write(dict.fromkeys(["reward", "terminated", "truncated"], np.zeros((3, 2))))
    print(client.status()["tables"]["paths"]["inserted_steps"], "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "6 False\n"


def test_a_batch_that_has_arrived_is_handed_out_while_the_next_is_being_decoded(serve, monkeypatch):
    client, decoded = serve(WindowTable("w", 10)), []
    stuck, release, decode = threading.Event(), threading.Event(), codec.decode_batch

    def decode_only_the_first_at_once(*message):
        if decoded:
            stuck.set()
            release.wait(30)
        decoded.append(message)
        return decode(*message)

    monkeypatch.setattr(codec, "decode_batch", decode_only_the_first_at_once)
    batches = client.sample("w", 1)
    with client.writer("w") as writer:
        writer.write(chunk(1, start=7))
    assert stuck.wait(30)
    assert (next(batches)["id"].item(), len(decoded)) == (7, 1)
    release.set()


@pytest.mark.parametrize("timeout", [0, 0.001])
def test_the_shortest_time_out_still_gets_a_batch_that_is_there_or_the_reason(timeout, serve):
    client = serve()
    writer, batches = client.writer("paths"), client.sample("paths", timeout=timeout)
    with pytest.raises(TimeoutError, match="waiting for a closed path"):
        next(batches)
    writer.write(chunk(3))
    writer.flush()
    assert next(batches)["id"].tolist() == [0, 1, 2]


def test_a_writer_with_too_many_lanes_is_refused_as_it_opens(serve):
    with pytest.raises(MillpondError, match="writer would have 9 lanes, but server.max_lanes is 8"):
        serve(server={"max_lanes": 8}).writer("paths", lanes=9)


@pytest.mark.parametrize(("ours", "side"), [(1, "client"), (3, "server")])
def test_ends_of_different_protocols_say_which_to_upgrade(ours, side, serve, monkeypatch):
    monkeypatch.setattr("millpond_core.client.batches.inbox.SAMPLE_PROTOCOL", ours)
    with pytest.raises(MillpondError, match=f"upgrade the {side}"):
        serve().sample("paths")
