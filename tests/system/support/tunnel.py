"""An independent implementation of the tunnel's packets (docs/protocol.md), and a mock gateway."""

import contextlib
import http.client
import http.server
import struct
import threading
from typing import NamedTuple

OPEN, SEND, POLL, CLOSE = range(4)
DONE, AGAIN, BUSY, END, GONE = range(1, 6)
HEADER = struct.Struct("<5sBBB16sQQII")


class Packet(NamedTuple):
    verb: int
    id: bytes = bytes(16)
    number: int = 0
    data: bytes = b""
    taken: int = 0
    max_bytes: int = 1 << 16
    reply: int = 0
    version: int = 1

    def pack(self):
        header_fields = (
            b"fedmq",
            self.version,
            self.verb,
            self.reply,
            self.id,
            self.number,
            self.taken,
        )
        return HEADER.pack(*header_fields, len(self.data), self.max_bytes) + self.data

    @classmethod
    def unpack(cls, body):
        magic, version, verb, reply, id, number, taken, size, max_bytes = HEADER.unpack_from(body)
        assert (magic, size) == (b"fedmq", len(body) - HEADER.size)
        return cls(verb, id, number, body[HEADER.size :], taken, max_bytes, reply, version)


def send_request(port, body, method="POST", path="/"):
    """Returns the response's status and body."""
    with contextlib.closing(
        http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    ) as connection:
        connection.request(method, path, body)
        response = connection.getresponse()
        return response.status, response.read()


def send_packet(port, *fields, **named_fields):
    status, body = send_request(port, Packet(*fields, **named_fields).pack())
    assert status == 200
    return Packet.unpack(body)


@contextlib.contextmanager
def start_gateway(port, handle_request):
    """Serves handle_request(body), which returns a status and a body, or None to disconnect."""

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self):
            self.close_connection = True
            with contextlib.suppress(OSError, http.client.HTTPException):
                if response := handle_request(self.rfile.read(int(self.headers["Content-Length"]))):
                    self.send_response(response[0])
                    self.send_header("Content-Length", str(len(response[1])))
                    self.end_headers()
                    self.wfile.write(response[1])
                    self.close_connection = False

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            server.shutdown()
