"""A client written from docs/protocol.md, on pyzmq, msgpack and PyNaCl. It shares no code with
fedmq, and a test can make it violate the protocol. Tensors are lists, and payloads are bytes."""

import contextlib
import os
import re
import struct
import time

import msgpack
import nacl.bindings
import pytest
import zmq
from zmq.utils import z85

DEFAULT_TIMEOUT_S = 60
INLINE_BYTES = TILE = 65536
WINDOW = 16 * TILE
HEADER = struct.Struct("<IIQ")
CHUNK_MARKER = 0xC1
INVALID, DENIED, REFUSED, RESTARTED = 1, 4, 7, 11
# PyNaCl's name of the cipher, key size and nonce size
CIPHERS = {
    "aegis128l": ("aegis128l", 16, 16),
    "aes256gcm": ("aes256gcm", 32, 12),
    "xchacha20poly1305": ("xchacha20poly1305_ietf", 32, 24),
}


class SessionClosed(Exception):
    """The broker sent `close`."""

    def __init__(self, message):
        super().__init__(message["text"])
        self.code = message["code"]


@contextlib.contextmanager
def expect_close(code, pattern):
    """The block must receive a `close` with `code`, and with text that matches `pattern`."""
    with pytest.raises(SessionClosed, match=pattern) as raised:
        yield
    assert raised.value.code == code, raised.value


def read_kit(path):
    kit = dict(re.findall(r'([\w-]+) = "(.*)"', path.read_text()))
    return {key: z85.decode(text) if key.endswith("-key") else text for key, text in kit.items()}


def pack_message(type, **keys):
    return msgpack.packb({"type": type, **keys})


def pack_hello(**keys):
    defaults = {"version": 1, "kind": "worker", "ciphers": ["xchacha20poly1305"], "instance": 1}
    return pack_message("hello", **{**defaults, **keys})


class Stream:
    """The chunks that follow one `pull`."""

    def __init__(self, cipher, pull):
        self._name, key_bytes, self._nonce_bytes = CIPHERS[cipher]
        self._key = pull["key"][:key_bytes]
        self.number, self.offset, self.serial = pull["stream"], pull.get("received", 0), 0
        self.limit, self.chunk = pull["limit"], pull["chunk"]

    def _apply_cipher(self, operation, data, header):
        nonce = self.serial.to_bytes(self._nonce_bytes, "little")
        self.serial += 1
        function = getattr(nacl.bindings, f"crypto_aead_{self._name}_{operation}")
        return function(bytes(data), header, nonce, self._key)

    def seal(self, payload):
        """Returns the next encrypted chunk of `payload`."""
        header = HEADER.pack(CHUNK_MARKER, self.number, self.offset)
        plaintext = payload[self.offset : min(self.offset + self.chunk, self.limit)]
        self.offset += len(plaintext)
        return header + self._apply_cipher("encrypt", plaintext, header)

    def open(self, frame):
        assert HEADER.unpack_from(frame) == (CHUNK_MARKER, self.number, self.offset)
        plaintext = self._apply_cipher("decrypt", frame[HEADER.size :], frame[: HEADER.size])
        self.offset += len(plaintext)
        return plaintext


class Client:
    """One connection. `kit` is the result of read_kit."""

    def __init__(self, kit):
        self.kit = kit
        self.control = self._connect(
            0,
            curve_serverkey=kit["broker-key"],
            curve_publickey=kit["public-key"],
            curve_secretkey=kit["secret-key"],
        )
        self.bulk = None
        self._deferred_messages = []
        self._last_stream = self._last_transfer = 0
        self._tensors = self._next_ping_s = None

    def get_address(self, channel):
        host, port = self.kit["address"].rsplit(":", 1)
        return host, int(port) + channel

    def _connect(self, channel, **options):
        socket = zmq.Context.instance().socket(zmq.DEALER)
        defaults = {"linger": 0, "sndhwm": 0, "rcvhwm": 0, "reconnect_ivl": -1}
        for name, value in {**defaults, **options}.items():
            setattr(socket, name, value)
        socket.connect("tcp://{}:{}".format(*self.get_address(channel)))
        return socket

    def close(self):
        for socket in filter(None, (self.control, self.bulk)):
            socket.close()

    def send(self, type, **keys):
        self.control.send(pack_message(type, **keys))

    def send_chunk(self, frame):
        (self.bulk or self.control).send(frame)

    def _send_ping_if_due(self):
        if self._next_ping_s and time.monotonic() >= self._next_ping_s:
            self._next_ping_s = time.monotonic() + self.welcome["heartbeat_ms"] / 1000
            self.send("ping")

    def _receive_frame(self):
        sockets = [socket for socket in (self.control, self.bulk) if socket]
        deadline = time.monotonic() + DEFAULT_TIMEOUT_S
        while time.monotonic() < deadline:
            self._send_ping_if_due()
            for socket in zmq.select(sockets, [], [], 0.05)[0]:
                if frame := socket.recv():
                    return frame
        raise TimeoutError(f"no frame from the broker for {DEFAULT_TIMEOUT_S} s")

    def receive(self, *types):
        """Returns the next message with a type in `types`, or for "chunk" the next chunk frame."""
        for message in self._deferred_messages:
            if message["type"] in types:
                self._deferred_messages.remove(message)
                return message
        while True:
            frame = self._receive_frame()
            if frame[0] == CHUNK_MARKER:
                if "chunk" in types:
                    return frame
                continue
            message = msgpack.unpackb(frame)
            if message["type"] in types:
                return message
            if message["type"] == "close":
                raise SessionClosed(message)
            if message["type"] == "ping":
                self.send("pong")
            elif message["type"] != "pong":
                self._deferred_messages.append(message)

    def send_hello(self, **keys):
        self.control.send(pack_hello(**keys))
        self.welcome = self.receive("welcome")
        self._next_ping_s = time.monotonic() + self.welcome["heartbeat_ms"] / 1000
        return self

    def call(self, type, **keys):
        self.send(type, request=1, **keys)
        return self.receive("reply")

    def request_ticket(self):
        self.send("ticket")
        return self.receive("ticket")["ticket"]

    def open_bulk(self):
        ticket = self.request_ticket()
        if self.bulk:
            self.bulk.close()
        self.bulk = self._connect(1, plain_username=b"fedmq", plain_password=ticket)
        self.bulk.send(b"")
        assert self.bulk.poll(DEFAULT_TIMEOUT_S * 1000) and self.bulk.recv() == b""

    def receive_task(self):
        """Returns the next task, with the previous task's `tensors` if the key is omitted."""
        task = self.receive("task")
        self._tensors = task.setdefault("tensors", self._tensors)
        return task

    def pull(self, offer, limit, received=0):
        self._last_stream += 1
        pull = {"stream": self._last_stream, "key": os.urandom(32), "chunk": TILE}
        pull |= {"received": received, "limit": limit}
        self.send("pull", transfer=offer["transfer"], bulk=bool(self.bulk), **pull)
        return Stream(self.welcome["cipher"], pull)

    def download(self, offer):
        if "values" in offer:
            return offer["values"]
        size, window = (
            get_payload_size(offer["tensors"]),
            min(offer["window"], WINDOW) // TILE * TILE,
        )
        stream, payload = self.pull(offer, min(window, size)), bytearray()
        while True:
            payload += stream.open(self.receive("chunk"))
            if len(payload) == size:
                self.send("received", transfer=offer["transfer"])
                return bytes(payload)
            limit = min(len(payload) + window, size)
            self.send(
                "credit", stream=stream.number, received=len(payload), limit=limit, chunk=TILE
            )

    def send_update(self, task, payload, **keys):
        """Sends the `update`, and returns its transfer number."""
        self._last_transfer += 1
        update = {key: task[key] for key in ("run", "assignment", "model", "round")}
        if len(payload) <= INLINE_BYTES:
            update["values"] = payload
        else:
            update |= {"transfer": self._last_transfer, "window": WINDOW}
        self.send("update", **{"weight": 1, **update, **keys})
        return self._last_transfer

    def receive_pull(self):
        return Stream(self.welcome["cipher"], self.receive("pull"))

    def upload(self, payload, stream=None):
        """Sends chunks as each `pull` and `credit` allows, and returns the `verdict`."""
        while True:
            while stream and stream.offset < stream.limit:
                self.send_chunk(stream.seal(payload))
            message = self.receive("pull", "credit", "verdict")
            if message["type"] == "verdict":
                return message
            if message["type"] == "pull":
                stream = Stream(self.welcome["cipher"], message)
            elif stream and message["stream"] == stream.number:
                stream.limit, stream.chunk = message["limit"], message["chunk"]

    def send_result(self, task, payload, **keys):
        self.send_update(task, payload, **keys)
        return self.upload(payload)


def get_payload_size(tensors):
    total = 0
    for _, type, *shape in tensors:
        size = 1 if type == "BOOL" else int(re.search(r"\d+", type)[0]) // 8
        for dimension in shape:
            size *= dimension
        total += size
    return total
