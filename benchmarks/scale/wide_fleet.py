"""The server's CPU time for a chunk, with 16 writers and with 1,000.

The writers ask for credit as actors do, and a learner takes batches and publishes. Both go as fast
as they can.
"""

import argparse
import asyncio
import itertools
import statistics
import time
from uuid import uuid4

import grpc
import numpy as np
from runs import address_of, cpu_seconds, service

import millpond
from millpond_core.data.chunk import Chunk
from millpond_core.proto import replay_pb2 as pb
from millpond_core.proto.replay_pb2_grpc import ReplayStub
from millpond_core.wire import codec

LENGTH, LANES = 32, 8
CHUNKS_A_BATCH, TIMED_BATCHES = 32, 100
WEIGHTS = {"weight": np.zeros(1000, np.float32)}
CHUNK = {name: np.zeros((LENGTH, LANES), np.float32) for name in ("reward", "value", "next_value")}
CHUNK |= {name: np.zeros((LENGTH, LANES), bool) for name in ("terminated", "truncated")}
CHUNK |= {"obs": np.ones((LENGTH, LANES, 17), np.float32)}


async def act(address: str) -> None:
    """Speaks the protocol itself, since one process cannot hold 1,000 clients and their threads."""
    envelope, payload = codec.encode_chunk(Chunk.of(CHUNK))
    piece = pb.Piece(payload_size=payload.size, data=bytes(payload.copy()))
    own_connection = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    async with grpc.aio.insecure_channel(address, own_connection) as channel:
        call = ReplayStub(channel).Write(wait_for_ready=True)
        await call.write(pb.WriteRequest(open={"writer_id": str(uuid4()), "tables": ["paths"]}))
        for sent in itertools.count():
            wanted = {"lanes": LANES, "length": LENGTH, "after_sequence": sent}
            await call.write(pb.WriteRequest(want_credit=wanted))
            while (answer := await call.read()).WhichOneof("kind") not in ("credit", "finished"):
                assert not answer.HasField("refusal"), answer
            if answer.HasField("finished"):
                return
            head = {"sequence": sent + 1, "version": answer.credit.version, "envelope": envelope}
            await call.write(pb.WriteRequest(chunk=head, piece=piece))


def learn(address: str, writers: int, server_pid: int) -> float:
    """Returns the server's CPU seconds for each chunk that it stored meanwhile."""
    with millpond.Client(address, framework="numpy") as client:
        batches = client.sample("paths", CHUNKS_A_BATCH * LENGTH * LANES)
        while client.status()["actors"] < writers:
            time.sleep(0.2)
        readings = []
        for count in (TIMED_BATCHES // 2, TIMED_BATCHES):  # The first batches warm it up.
            for _ in range(count):
                client.publish(WEIGHTS)
                next(batches)
            inserted = client.status()["tables"]["paths"]["inserted_steps"]
            readings.append((cpu_seconds(server_pid), inserted / (LENGTH * LANES)))
        client.finish()
    seconds, chunks = np.diff(readings, axis=0)[0]
    return float(seconds / chunks)


async def seconds_a_chunk(writers: int) -> float:
    settings = "--listen=127.0.0.1:0", "--insecure", "--set=tables.paths.max_lag=4"
    with service("replay-server", "cartpole", *settings) as server:
        address = address_of(server)
        learning = asyncio.to_thread(learn, address, writers, server.pid)
        acting = asyncio.gather(*(act(address) for _ in range(writers)))
        seconds, _ = await asyncio.gather(learning, acting)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    ratios = []
    for _ in range(parser.parse_args().rounds):
        few, many = (asyncio.run(seconds_a_chunk(writers)) for writers in (16, 1000))
        print(f"a chunk takes {few * 1e6:.0f} µs with 16 writers, {many * 1e6:.0f} with 1,000")
        ratios.append(many / few)
    print(f"that is {statistics.median(ratios):.2f} times as long; the target is at most 1.5")


if __name__ == "__main__":
    main()
