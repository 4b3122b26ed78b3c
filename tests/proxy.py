"""A TCP relay on loopback, whose connections a test can cut or silence."""

import socket
import threading
from contextlib import suppress


class Proxy:
    """`budget()` gives the bytes that each direction of a connection carries before it is cut."""

    def __init__(self, target, budget=lambda: float("inf")):
        host, port = target.rsplit(":", 1)
        self._target, self._budget, self._pairs = (host, int(port)), budget, set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.connections, self.silent = 0, False
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        for pair in self._pairs.copy():
            self._end(pair)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                try:
                    pair = near, socket.create_connection(self._target)
                except OSError:
                    near.close()
                    continue
                self._pairs.add(pair)
                self.connections += 1
                for ends in (pair, pair[::-1]):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    arguments = (*ends, self._budget(), pair)
                    threading.Thread(target=self._relay, args=arguments, daemon=True).start()

    def _relay(self, source, sink, left, pair):
        with suppress(OSError):
            while left > 0 and (data := source.recv(int(min(left, 1 << 16)))):
                left -= len(data)
                if not self.silent:
                    sink.sendall(data)
        if not self.silent:
            self._end(pair)

    def _end(self, pair):
        self._pairs.discard(pair)
        for each in pair:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)  # each is closed once no thread holds it
