"""Past each limit, the refusal names the setting and the server goes on."""

import numpy as np
import pytest
import torch

from millpond import ChunkError, ConfigError, MillpondError
from millpond_core.system.limits import Limits
from support import chunk, eventually, table_status

WIDE = np.random.default_rng(0).random((4, 1, 100))
CHUNKS = {
    "max_message_bytes": (2000, chunk(4, obs=WIDE)),
    "max_decoded_bytes": (2000, chunk(4, obs=WIDE * 0)),
    "max_fields": (7, chunk(4, a=WIDE, b=WIDE, c=WIDE)),
    "max_lanes": (2, chunk(4, 3)),
}


@pytest.mark.parametrize("told", [True, False], ids=["by the client", "by the server"])
@pytest.mark.parametrize("setting", CHUNKS)
def test_a_chunk_past_a_limit(setting, told, serve, monkeypatch):
    limit, columns = CHUNKS[setting]
    client = serve(server={setting: limit})
    with monkeypatch.context() as patch:
        if not told:  # The writer does not take in the limits that the server sends.
            patch.setattr(Limits, "model_construct", lambda **sent: Limits())
        writer = client.writer("paths")
    with pytest.raises(
        ChunkError if told else MillpondError, match=f"server.{setting} is {limit:,}"
    ):
        writer.write(columns)
    with client.writer("paths") as other:
        other.write(chunk(4))
    assert table_status(client)["inserted_steps"] == 4


def test_a_batch_or_a_policy_past_a_limit(serve):
    client = serve(server={"max_batch_size": 1000, "max_message_bytes": 2000})
    with client.writer("paths") as writer:
        writer.write(chunk(4))
    with pytest.raises(ConfigError, match="1,001 steps or windows, but server.max_batch_size"):
        client.sample("paths", 1001)
    with pytest.raises(ConfigError, match="batch would have .* server.max_message_bytes"):
        client.sample("paths", 1000)
    with pytest.raises(MillpondError, match="policy would have .* server.max_message_bytes"):
        client.publish({"w": torch.zeros(1000)})
    assert client.publish({"w": torch.zeros(10)}) == 1


def test_too_many_streams(serve):
    client = serve(server={"max_streams": 2})
    writers = [client.writer("paths") for _ in range(2)]
    with pytest.raises(MillpondError, match="3 streams, but server.max_streams is 2"):
        client.sample("paths", 4)
    writers[0].close()
    eventually(lambda: client.status()["actors"] == 1)
    client.sample("paths", 4)
