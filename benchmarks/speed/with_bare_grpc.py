"""The transport alone: each chunk's bytes as one message, to a server that throws them away."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import work

from millpond.launch import process
from millpond_core.system.scheduling import schedule_as_batch_work


def swallow(requests: Iterator[bytes], context: object) -> bytes:
    return str(sum(1 for _ in requests)).encode()


def serve() -> None:
    methods: dict[str, Any] = {"Write": grpc.stream_unary_rpc_method_handler(swallow)}
    server = grpc.server(
        ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("Bare", methods)]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    work.serve_at(f"127.0.0.1:{port}")


def measure(scheduling: str) -> work.Figures:
    """With "batch", both ends are scheduled as Millpond's own threads are."""
    if scheduling == "batch":
        schedule_as_batch_work()
    message = b"".join(column.tobytes() for column in work.chunks("vector")[0].values())

    def messages(until: float) -> Iterator[bytes]:
        while time.perf_counter() < until:
            yield message

    with (
        work.second_process() as (address, _),
        grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        write: Any = channel.stream_unary("/Bare/Write")
        for seconds in (work.SECONDS / 6, work.SECONDS):
            started = time.perf_counter()
            count = int(write(messages(started + seconds)))
        rate = count * work.STEPS / (time.perf_counter() - started)
        return {"path insert": {f"{scheduling} scheduling": rate}}


if __name__ == "__main__":
    process.prepare(threads=1)  # Its settings of the allocator make gRPC faster.
    work.run({"serve": serve, "measure": measure})
