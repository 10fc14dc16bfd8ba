"""A loopback proxy in front of the test server, to count its requests, delay them, fail them or cut them off."""

import re
import socket
import threading
import time
from contextlib import suppress

REQUEST = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) (/\S*) HTTP/1\.1\r\n")
ANSWERS = {
    "throttled": (503, "SlowDown"),
    "failed": (500, "InternalError"),
    "conflict": (409, "ConditionalRequestConflict"),
    "expired": (400, "ExpiredToken"),
    "denied": (403, "AccessDenied"),
}


def answer(method, status, code):
    body = (
        f"<?xml version='1.0' encoding='UTF-8'?><Error><Code>{code}</Code><Message>{code} {'.' * 200}</Message></Error>"
    )
    head = (
        f"HTTP/1.1 {status} {code}\r\nContent-Type: application/xml\r\nContent-Length: {len(body)}\r\nConnection: close"
    )
    return f"{head}\r\n\r\n{'' if method == 'HEAD' else body}".encode()


class Proxy:
    def __init__(self, server_port, delay_seconds=0.0):
        # `fault(method, path, head)` may give one of ANSWERS, "silence", or "lost" for an answer that never arrives.
        self.requests, self.fault = [], lambda method, path, head: None
        self._server_port, self._delay_seconds, self._open = server_port, delay_seconds, []
        self._losing = set()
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
                    fault = self.fault(request[1].decode(), request[2].decode(), bytes(buffer[:size]))
                    if fault == "lost":
                        self._losing.add(sink)
                    elif fault:
                        if fault in ANSWERS:
                            source.sendall(answer(request[1].decode(), *ANSWERS[fault]))
                        source.shutdown(socket.SHUT_WR)
                        while source.recv_into(buffer):
                            pass
                        break
                if source in self._losing and buffer[:12] != b"HTTP/1.1 100":
                    break
                sink.sendall(buffer[:size])
            sink.shutdown(socket.SHUT_WR)
