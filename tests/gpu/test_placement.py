"""Which device a table whose device is "auto" goes on."""

import pytest
import torch

from millpond import ConfigError, MillpondError, PathTable, WindowTable
from millpond.config import sources
from millpond.config.config import parse_tables
from millpond.launch.placement import make_tables
from numbered import Numbered

pytestmark = pytest.mark.cuda
each_kind = pytest.mark.parametrize("kind", [PathTable, WindowTable])


def devices(source, **overrides):
    sections = sources.read(source, {k.replace("__", "."): v for k, v in overrides.items()})
    return {each.name: str(each.device) for each in make_tables(sections, parse_tables(sections))}


def test_a_table_goes_with_its_learner():
    assert devices("cartpole") == {"paths": "cpu"}
    assert devices("pong") == {"paths": "cuda:0"}
    assert devices("cartpole", learners__main__device="cuda") == {"paths": "cuda:0"}
    assert devices("cartpole", tables__paths__device="cuda") == {"paths": "cuda:0"}


@pytest.mark.parametrize("algorithm", ["dqn", "one of a plugin that the server lacks"])
def test_a_learner_need_not_name_its_table(algorithm):
    learners = {"main": {"algorithm": algorithm, "device": "cpu"}}
    config = {"tables": {"windows": {"kind": "window"}}, "learners": learners}
    assert devices(config) == {"windows": "cpu"}


@pytest.mark.parametrize("obstacle", ["remote", "shard", "mix", "no links", "no bindings"])
def test_a_table_stays_on_the_host_if_its_learner_could_not_map_it(obstacle, request, monkeypatch):
    learner = {
        "algorithm": "dqn",
        "table": "auto",
        "mix": {"named": 0.5} if obstacle == "mix" else {},
    }
    tables = {"auto": {"kind": "window"}, "named": {"kind": "window", "device": "cuda"}}
    sections = sources.read({"tables": tables, "learners": {"main": learner}}, {})
    monkeypatch.setenv("MILLPOND_SHARED_MEMORY", str(obstacle != "no links"))
    if obstacle == "no bindings":
        request.getfixturevalue("without_bindings")
    made = make_tables(sections, parse_tables(sections), obstacle != "remote", obstacle == "shard")
    assert [str(each.device) for each in made] == ["cpu", "cuda:0"]


def test_a_table_goes_on_its_learners_card():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert devices("pong", learners__main__device="cuda:1") == {"paths": "cuda:1"}


@each_kind
def test_one_that_does_not_fit_goes_on_the_host_and_says_so(kind, machine, caplog):
    machine.free_bytes = 1 << 20
    table = kind("t", 100_000)
    table.write(Numbered(2).chunk(40))
    assert (str(table.device), table.sample(8)["id"].is_cpu) == ("cpu", True)
    assert 'table "t" is on the host, since it needs' in caplog.text


@each_kind
def test_an_unusable_gpu_is_passed_over_or_named(kind, machine, caplog):
    machine.fault = "CUDA error: no kernel image is available for execution on the device"
    assert str(kind("t").device) == "cpu"
    assert "is on the host, since the GPU is unusable (CUDA error: no kernel" in caplog.text
    with pytest.raises(ConfigError, match=r'cannot use cuda \(CUDA error.*its device to "cpu"'):
        kind("t", device="cuda")


def test_a_full_gpu_is_reported_with_the_cure_through_a_server(serve, machine):
    client = serve(PathTable("t", 100_000, device="cuda"), PathTable("host", device="cpu"))
    machine.free_bytes = 10_000
    with client.writer("host") as writer:
        writer.write(Numbered(8).chunk(400))
    with pytest.raises(MillpondError, match="no memory left for a batch: lower the sampler's size"):
        next(client.sample("host", 2000, device="cuda"))
    with (
        pytest.raises(MillpondError, match="no memory left for a table: lower its capacity"),
        client.writer("t") as writer,
    ):
        writer.write(Numbered(8).chunk(400))
