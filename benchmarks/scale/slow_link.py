"""A TCP relay on loopback that holds all bytes back for a while, as a long link does."""

import asyncio
import threading
from contextlib import suppress
from typing import Self


class SlowLink:
    """Delays each direction by `seconds`, and limits no bandwidth. Connect to its `address`.

    A client must have shared memory turned off, or its batches would go round the link.
    """

    def __init__(self, target: str, seconds: float) -> None:
        self._host, _, self._port = target.rpartition(":")
        self._seconds = seconds
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._join, "127.0.0.1"))
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._loop.call_soon_threadsafe(self._server.close)

    async def _join(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            far_reader, far_writer = await asyncio.open_connection(self._host, int(self._port))
        except OSError:
            writer.close()
            return
        await asyncio.gather(self._carry(reader, far_writer), self._carry(far_reader, writer))

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        on_the_way: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def deliver() -> None:
            while True:
                due, data = await on_the_way.get()
                await asyncio.sleep(due - self._loop.time())
                if not data:
                    return writer.close()
                writer.write(data)

        delivering = asyncio.create_task(deliver())
        with suppress(OSError):
            while data := await reader.read(1 << 20):
                on_the_way.put_nowait((self._loop.time() + self._seconds, data))
        on_the_way.put_nowait((self._loop.time() + self._seconds, b""))
        await delivering
