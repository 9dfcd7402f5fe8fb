"""ZMTP 3.0 with PLAIN and CURVE on a raw socket, for behaviour that libzmq cannot produce:
incomplete messages, incomplete handshakes and a peer that stops reading."""

import contextlib
import os
import select
import socket
import struct

from nacl.bindings import crypto_box_easy_afternm
from nacl.public import Box, PrivateKey, PublicKey

MORE, LONG, COMMAND = 1, 2, 4
DEFAULT_TIMEOUT_S = 60


def encode_frame(body, flags=0):
    if len(body) < 256:
        return bytes([flags, len(body)]) + body
    return struct.pack(">BQ", flags | LONG, len(body)) + body


def _encode_properties(extra):
    pairs = {b"Socket-Type": b"DEALER", **extra}.items()
    return b"".join(bytes([len(k)]) + k + struct.pack(">I", len(v)) + v for k, v in pairs)


class Peer:
    """A connection that has exchanged ZMTP greetings, before the security handshake."""

    def __init__(self, address, mechanism):
        self.socket = socket.create_connection(address, DEFAULT_TIMEOUT_S)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._box, self._nonce = None, 0
        self.socket.sendall(b"\xff" + bytes(8) + b"\x7f\x03\x00" + mechanism.ljust(52, b"\0"))
        self._read(64)

    def close(self):
        self.socket.close()

    def _read(self, byte_count):
        data = b""
        while len(data) < byte_count:
            if not (received := self.socket.recv(byte_count - len(data))):
                raise ConnectionResetError("the broker closed the connection")
            data += received
        return data

    def _read_frame(self):
        flags = self._read(1)[0]
        return self._read(int.from_bytes(self._read(8 if flags & LONG else 1), "big"))

    def _send_command(self, body):
        """Sends a command, and returns the data of the broker's response."""
        self.socket.sendall(encode_frame(body, COMMAND))
        response = self._read_frame()
        if not response.startswith((b"\x07WELCOME", b"\x05READY")):
            raise PermissionError(response[-3:].decode())  # the ZAP status code
        return response[1 + response[0] :]

    def _seal(self, box, prefix, plaintext):
        self._nonce += 1
        nonce = self._nonce.to_bytes(8, "big")
        return nonce + crypto_box_easy_afternm(plaintext, prefix + nonce, box.shared_key())

    def handshake_plain(self, ticket):
        self._send_command(b"\x05HELLO\x05fedmq" + bytes([len(ticket)]) + ticket)
        self._send_command(b"\x08INITIATE" + _encode_properties({}))
        return self

    def handshake_curve(self, kit, properties=None):
        server_key, ephemeral_key = PublicKey(kit["broker-key"]), PrivateKey.generate()
        public_key, hello_box = bytes(ephemeral_key.public_key), Box(ephemeral_key, server_key)
        proof = self._seal(hello_box, b"CurveZMQHELLO---", bytes(64))
        welcome = self._send_command(b"\x05HELLO\x01\x00" + bytes(72) + public_key + proof)
        welcome = hello_box.decrypt(welcome[16:], b"WELCOME-" + welcome[:16])
        server_ephemeral_key, cookie, nonce = PublicKey(welcome[:32]), welcome[32:], os.urandom(16)
        vouch = Box(PrivateKey(kit["secret-key"]), server_ephemeral_key).encrypt(
            public_key + bytes(server_key), b"VOUCH---" + nonce
        )
        self._box = Box(ephemeral_key, server_ephemeral_key)
        initiate = (
            kit["public-key"] + nonce + vouch.ciphertext + _encode_properties(properties or {})
        )
        self._send_command(
            b"\x08INITIATE" + cookie + self._seal(self._box, b"CurveZMQINITIATE", initiate)
        )
        return self

    def encode(self, body, flags=0):
        """Returns one encoded message frame."""
        if not self._box:
            return encode_frame(body, flags)
        sealed = self._seal(self._box, b"CurveZMQMESSAGEC", bytes([flags]) + body)
        return encode_frame(b"\x07MESSAGE" + sealed)

    def send(self, body, flags=0):
        self.send_raw(self.encode(body, flags))

    def receive(self):
        data = self._read_frame()
        if not self._box:
            return data
        return self._box.decrypt(data[16:], b"CurveZMQMESSAGES" + data[8:16])[1:]

    def is_disconnected(self, timeout_s=0):
        """True once the broker has closed the connection, even if unread bytes remain."""
        poll = select.poll()
        poll.register(self.socket, select.POLLRDHUP)
        return bool(poll.poll(timeout_s * 1000))

    def send_raw(self, data):
        """Like sendall, but stops on disconnection: a full socket would block until a reset."""
        poll, data = select.poll(), memoryview(data)
        poll.register(self.socket, select.POLLOUT | select.POLLRDHUP)
        with contextlib.suppress(ConnectionError):
            while data and poll.poll(DEFAULT_TIMEOUT_S * 1000) and not self.is_disconnected():
                data = data[self.socket.send(data) :]

    def send_until_disconnected(self, make_bytes, max_bytes):
        """Sends until disconnected or `max_bytes` are sent. Returns True if disconnected."""
        while max_bytes > 0 and not self.is_disconnected():
            data = make_bytes()
            self.send_raw(data)
            max_bytes -= len(data)
        return self.is_disconnected(DEFAULT_TIMEOUT_S / 3)
