"""Names and shapes that cannot be sent, stored or printed as they are."""

import numpy as np
import pytest
import torch

from millpond import ChunkError, ConfigError, Field, PathTable, WindowTable
from millpond.cli.status_view import show_status
from millpond.config import sources
from support import WEIGHTS, chunk

LONE = "a\ud800"
NAMING = {
    "new table": lambda client: WindowTable(LONE),
    "written table": lambda client: client.writer(LONE),
    "writer": lambda client: client.writer("paths", name=LONE),
    "followed policy": lambda client: client.writer("paths", policy=LONE),
    "sampled table": lambda client: client.sample(LONE),
    "sampled field": lambda client: client.sample("paths", fields=LONE),
    "ranked table": lambda client: client.top_priorities(LONE, 1),
    "published policy": lambda client: client.publish(WEIGHTS, name=LONE),
    "weight": lambda client: client.publish({LONE: torch.zeros(1)}),
    "watched policy": lambda client: next(client.watch(LONE)),
    "declared field": lambda client: PathTable("t", spec={LONE: Field("int32")}),
}


def nested(leaf, depth=2000):
    for _ in range(depth):
        leaf = {"in": leaf}
    return leaf


def test_a_lone_surrogate_is_refused_in_every_name(serve):
    client = serve()
    for call in NAMING.values():
        with pytest.raises(ConfigError, match=r"name 'a\\ud800' has a lone surrogate"):
            call(client)
    with client.writer("paths") as writer, pytest.raises(ChunkError, match="lone surrogate"):
        writer.write(chunk(2) | {LONE: np.zeros((2, 1))})


def test_status_writes_out_what_a_terminal_would_act_on(serve, capsys):
    client = serve(PathTable("t\x1b[2J"))
    client.publish(WEIGHTS, name="p\nforged line")
    show_status(client.status())
    printed = capsys.readouterr().out
    assert (r"t\x1b[2J" in printed, r"p\nforged line" in printed) == (True, True)
    assert not any(line.startswith("forged") or "\x1b" in line for line in printed.splitlines())


def test_deep_nesting_is_refused(serve, tmp_path):
    step = {name: each[0] for name, each in chunk(1).items()}
    with serve().writer("paths") as writer:
        with pytest.raises(ChunkError, match="nested more than 100 deep: flatten it"):
            writer.write(chunk(1, obs=nested(np.zeros((1, 1)))))
        with pytest.raises(ChunkError, match="nested more than 100 deep"):
            writer.append(step | {"obs": nested(np.zeros(1))})
    with pytest.raises(ConfigError, match="nested more than 100 deep"):
        PathTable("t", spec={"obs": nested(Field("int32"))})
    (tmp_path / "deep.toml").write_text("[env]\nkwargs = " + "{a = " * 2000 + "1" + "}" * 2000)
    for source in (tmp_path / "deep.toml", {"env": nested(1)}):
        with pytest.raises(ConfigError, match="nested too deeply"):
            sources.read(source)


@pytest.mark.parametrize("shape", [[-1], [None], [2.5], 3, "ab"], ids=repr)
def test_a_fields_shape_must_be_sizes(shape):
    with pytest.raises(ConfigError, match="whole numbers from 0 up.*pad a field"):
        Field("int32", shape)
