"""What becomes of the batches that a sampler holds as its server stops."""

import pytest

from millpond import Client, PathTable, Server, open_snapshot
from proxy import Proxy
from support import chunk, eventually, table_status


def started(address, folder):
    return Server([PathTable("paths", device="cpu")], address, out=folder, insecure=True)


@pytest.mark.parametrize("can_answer", [True, False])
def test_they_come_back_or_stay_in_doubt_and_each_step_is_served_once(can_answer, tmp_path):
    server = started("127.0.0.1:0", tmp_path)
    with Proxy(server.address) as proxy, Client(proxy.address, shared_memory=False) as client:
        with client.writer("paths") as writer:
            writer.write(chunk(10))
        batches = client.sample("paths", 2, timeout=30)
        served = next(batches)["id"].tolist()
        eventually(lambda: table_status(client)["ready_steps"] == 4)
        proxy.silent = not can_answer
        server.close()
        assert len(open_snapshot(tmp_path)["paths"].sample()["id"]) == (8 if can_answer else 4)
        if not can_answer:
            served += next(batches)["id"].tolist()  # The stopped server never hears of this.
        with started(server.address, tmp_path):
            proxy.silent = False
            proxy.cut()
            while len(served) < 10:
                served += next(batches)["id"].tolist()
            assert sorted(served) == list(range(10))
            eventually(lambda: table_status(client)["sampled_steps"] == 10)
            batches.close()
