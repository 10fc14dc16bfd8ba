"""A loopback proxy in front of the test server, to count its requests, delay them or cut them off."""

import re
import socket
import threading
import time
from contextlib import suppress

REQUEST = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) (/\S*) HTTP/1\.1\r\n")


class Proxy:
    def __init__(self, server_port, delay_seconds=0.0):
        self.requests = []
        self._server_port, self._delay_seconds, self._open = server_port, delay_seconds, []
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.endpoint = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        for each in (self._listener, *self._open):
            with suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection(("127.0.0.1", self._server_port))
                self._open += client, server
                for source, sink in ((client, server), (server, client)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._relay, args=(source, sink, source is client), daemon=True).start()

    def _relay(self, source, sink, upstream):
        buffer = memoryview(bytearray(2**18))
        with suppress(OSError):
            while size := source.recv_into(buffer):
                if upstream and (request := REQUEST.match(buffer[:size])):
                    self.requests.append((request[1].decode(), request[2].decode()))
                    time.sleep(self._delay_seconds)
                sink.sendall(buffer[:size])
            sink.shutdown(socket.SHUT_WR)
