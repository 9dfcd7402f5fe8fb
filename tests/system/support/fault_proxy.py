"""A TCP proxy between sites and their broker, which can record, disconnect, stall and corrupt.

def test_reconnects(federation, make_proxy):
    proxy = make_proxy(federation)
    proxy.bulk.up.add_trigger(100_000, ProxyPort.disconnect)
    federation.start_site("a", SOURCE, env={"FEDMQ_ADDRESS": proxy.address})
"""

import contextlib
import socket
import threading
import time

READ_BYTES = 256 << 10
PACKET_BYTES = 1400


class Direction:
    """One direction of all connections of a ProxyPort. Thread-safe."""

    def __init__(self, proxy_port):
        self._proxy_port = proxy_port
        self._lock = threading.RLock()
        self._triggers = []
        self._is_forwarding = threading.Event()
        self._is_forwarding.set()
        self._bytes_per_second = None
        self._busy_until = 0.0
        self.byte_count = 0
        self.recordings = []  # one per connection, if recording is enabled
        self.tamper = None  # maps the bytes of each read to the bytes to forward

    def stall(self):
        """Stops forwarding, and keeps the connections open."""
        self._is_forwarding.clear()

    def resume(self):
        self._is_forwarding.set()

    def limit_rate(self, bytes_per_second):
        """All connections share the rate, packet by packet."""
        self._bytes_per_second = bytes_per_second

    def _send(self, destination, data):
        if not self._bytes_per_second:
            destination.sendall(data)
            return
        for offset in range(0, len(data), PACKET_BYTES):
            packet = data[offset : offset + PACKET_BYTES]
            with self._lock:
                now = time.monotonic()
                self._busy_until = max(self._busy_until, now) + len(packet) / self._bytes_per_second
                delay = self._busy_until - now
            time.sleep(delay)
            destination.sendall(packet)

    def add_trigger(self, byte_count, action):
        """Calls action(proxy_port) once, after exactly `byte_count` more bytes are forwarded."""
        self._insert_trigger(byte_count, action)

    def corrupt(self, after=0):
        """Flips one bit, at an offset of `after` bytes from the current position."""
        self._insert_trigger(after, None)

    def _insert_trigger(self, byte_count, action):
        with self._lock:
            self._triggers.append((self.byte_count + byte_count, action))
            self._triggers.sort(key=lambda trigger: trigger[0])

    def _split_at_trigger(self, data):
        """Returns the prefix of `data` up to the next trigger, and the action to call after it."""
        with self._lock:
            trigger_offset, action = self._triggers[0] if self._triggers else (float("inf"), None)
            remaining_bytes = max(trigger_offset - self.byte_count, 0)
            if action and remaining_bytes <= len(data):
                data = data[:remaining_bytes]
                self._triggers.pop(0)
            elif not action and remaining_bytes < len(data):
                data = data[:remaining_bytes] + bytes([data[remaining_bytes] ^ 1])
                self._triggers.pop(0)
            else:
                action = None
            self.byte_count += len(data)
            return data, action

    def _forward(self, source, destination, is_recorded):
        recording = bytearray()
        if is_recorded:
            self.recordings.append(recording)
        with contextlib.suppress(OSError):
            while data := source.recv(READ_BYTES):
                data = self.tamper(data) if self.tamper else data
                while data:
                    self._is_forwarding.wait()
                    part, action = self._split_at_trigger(data)
                    data = data[len(part) :]
                    if is_recorded:
                        recording += part
                    self._send(destination, part)
                    if action:
                        action(self._proxy_port)
        self._is_forwarding.wait()  # a stall delays the EOF too
        _shut_down_sockets(source, destination)


class ProxyPort:
    """One proxied port. `up` is toward the broker, and `down` toward the sites."""

    def __init__(self, port, target_port, record=False):
        self.up, self.down = Direction(self), Direction(self)
        self.connection_count = 0
        self._port, self._target_port, self._is_recorded = port, target_port, record
        self._listener = None
        self._sockets = set()
        self.listen()

    def listen(self):
        """Accepts connections again, after stop_listening()."""
        self._listener = socket.create_server(("127.0.0.1", self._port))
        self._acceptor = _start_thread(self._accept_connections, self._listener)

    def stop_listening(self):
        """Makes new connections fail with ECONNREFUSED. Open connections are unaffected."""
        if self._listener:
            _shut_down_sockets(self._listener)
            self._acceptor.join()
            self._listener.close()
            self._listener = None

    def disconnect(self):
        """Shuts down both sockets of each open connection."""
        _shut_down_sockets(*self._sockets.copy())

    def stall(self):
        self.up.stall()
        self.down.stall()

    def resume(self):
        self.up.resume()
        self.down.resume()

    def _accept_connections(self, listener):
        with contextlib.suppress(OSError):
            while True:
                _start_thread(self._handle_connection, listener.accept()[0])

    def _handle_connection(self, client):
        with client, socket.socket() as server, contextlib.suppress(OSError):
            server.connect(("127.0.0.1", self._target_port))
            for sock in client, server:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets |= {client, server}
            self.connection_count += 1
            down = _start_thread(self.down._forward, server, client, self._is_recorded)
            self.up._forward(client, server, self._is_recorded)
            down.join()
            self._sockets -= {client, server}


class FaultProxy:
    """Proxies a broker's control and bulk ports on `port` and `port` + 1."""

    def __init__(self, port, broker_port, record=False):
        self.port = port
        self.address = f"127.0.0.1:{port}"
        self.control = ProxyPort(port, broker_port, record)
        self.bulk = ProxyPort(port + 1, broker_port + 1, record)
        self.ports = (self.control, self.bulk)

    def disconnect(self):
        for proxy_port in self.ports:
            proxy_port.disconnect()

    def stall(self):
        for proxy_port in self.ports:
            proxy_port.stall()

    def resume(self):
        for proxy_port in self.ports:
            proxy_port.resume()

    def close(self):
        for proxy_port in self.ports:
            proxy_port.stop_listening()
        self.disconnect()
        self.resume()


def _start_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _shut_down_sockets(*sockets):
    """Unlike close, this wakes the threads that are blocked on `sockets`."""
    for sock in sockets:
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)
