"""A secure aggregation client written from docs/protocol.md, which shares no code with fedmq.

It adds 1 to float32 values with weight 1, supports only ChaCha20, can stop at any step, and keeps
no unmask log.
"""

import functools
import hashlib
import os
import struct

import nacl.bindings as sodium
import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms

from support import wire

KEYS, SHARES, MASK, CONFIRM, UNMASK = range(1, 6)
TILE_WORDS = 2048
FULL_SCALE = 2**31 - 2**16


def update_digest(state, *parts):
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        state = hashlib.blake2b(data, key=state, digest_size=32).digest()
    return state


def multiply_gf256(a, b):
    product = 0
    for bit in range(8):
        product ^= a * (b >> bit & 1)
        a = a << 1 ^ 0x11D * (a >> 7)
    return product


def split_secret(secret, threshold, share_count):
    rows = [*(os.urandom(32) for _ in range(threshold - 1)), secret]
    columns = list(zip(*rows, strict=True))

    def evaluate_polynomial(point, column):
        return functools.reduce(
            lambda value, coefficient: multiply_gf256(value, point) ^ coefficient, column
        )

    return [
        bytes(evaluate_polynomial(point, column) for column in columns)
        for point in range(1, share_count + 1)
    ]


def generate_keystream(seed, stream_index, byte_count):
    nonce = bytes(4) + stream_index.to_bytes(12, "little")
    return Cipher(algorithms.ChaCha20(seed, nonce), None).encryptor().update(bytes(byte_count))


def derive_shared_keys(key_pair, peer_key):
    """Returns the receive key, the send key, and whether this site's public key sorts first."""
    is_first = key_pair[0] < peer_key
    derive = (
        sodium.crypto_kx_client_session_keys if is_first else sodium.crypto_kx_server_session_keys
    )
    return *derive(*key_pair, peer_key), is_first


class Site:
    def __init__(self, kit, bound=2, **readiness):
        self.bound = bound
        self.readiness = {"version": 2, "metrics": []} | readiness
        self.client = wire.Client(wire.read_kit(kit)).send_hello(job="job")
        self.client.receive("joined")

    def run_task(self, stop_at=None):
        """Runs one task and returns the ack. Returns early, with the request, at step `stop_at`
        of the sum of updates."""
        self.task = task = self.client.receive_task()
        self.value_count = len(self.client.download(task)) // 4
        self.assignment_id = {"run": task["run"], "assignment": task["assignment"]}
        self.client.send("update", **self.assignment_id, model=task["model"], secure=self.readiness)
        steps = {
            KEYS: self._generate_keys,
            SHARES: self._encrypt_shares,
            MASK: self._mask_update,
            UNMASK: self._reveal_shares,
        }
        while (request := self.client.receive("secure", "verdict"))["type"] == "secure":
            if request["step"] == KEYS:
                self.parameters = request
            if request["step"] == stop_at and not self.parameters.get("sizing"):
                break
            response = steps.get(request["step"], lambda _: {})(request)
            self.client.send("secure", **self.assignment_id, turn=request["turn"], **response)
        return request

    def _generate_keys(self, parameters):
        task, secure = self.task, self.task["secure"]
        [(name, dtype, *shape)] = task["tensors"]
        layout = f"{name}\0{dtype}\0".encode() + struct.pack(
            f"<{1 + len(shape)}Q", len(shape), *shape
        )
        self.has_fractions = len(shape) == 1 and self.value_count <= 65536
        integer_keys = ("sizing", "aegis", "double_width", "site_count", "cohort")
        self.digest = update_digest(
            bytes(32),
            *("fedmq secure aggregation 2", "job", task["name"], task.get("config", "{}")),
            struct.pack("<4Q", task["round"], secure["threshold"], task["job_id"], 1),
            struct.pack("<3d", secure["max_weight"], secure.get("range", 0), 0),
            hashlib.blake2b(layout, digest_size=16).digest(),
            b"",
            struct.pack("<5Q", *(parameters.get(key, 0) for key in integer_keys)),
            parameters.get("bounds", b""),
            "group",
        )
        self.share_key_pair = sodium.crypto_kx_keypair()
        self.mask_key_pair = sodium.crypto_kx_keypair()
        self.seed = os.urandom(32)
        return {"keys": self.share_key_pair[0] + self.mask_key_pair[0]}

    def _encrypt_shares(self, request):
        self.group = [peer["keys"] for peer in request["group"]]
        self.index = self.group.index(self.share_key_pair[0] + self.mask_key_pair[0])
        self.digest = update_digest(self.digest, *self.group)
        sizes = self.task["secure"]["threshold"], len(self.group)
        pairs = zip(
            split_secret(self.mask_key_pair[1], *sizes),
            split_secret(self.seed, *sizes),
            strict=True,
        )
        shares = [key_share + seed_share for key_share, seed_share in pairs]
        self.peer_shares = {self.index: shares[self.index]}
        encrypted_shares = [
            bytes(80)
            if index == self.index
            else sodium.crypto_aead_chacha20poly1305_ietf_encrypt(
                shares[index],
                self.digest,
                bytes(12),
                derive_shared_keys(self.share_key_pair, keys[:32])[1],
            )
            for index, keys in enumerate(self.group)
        ]
        return {"boxes": b"".join(encrypted_shares)}

    def _mask_update(self, request):
        masks = [(self.seed, 1)]
        for index, keys in enumerate(self.group):
            if index != self.index and request["senders"][index]:
                ciphertext = request["boxes"][80 * index : 80 * index + 80]
                self.peer_shares[index] = sodium.crypto_aead_chacha20poly1305_ietf_decrypt(
                    ciphertext,
                    self.digest,
                    bytes(12),
                    derive_shared_keys(self.share_key_pair, keys[:32])[0],
                )
                from_peer, to_peer, is_first = derive_shared_keys(self.mask_key_pair, keys[32:])
                masks.append((to_peer, 1) if is_first else (from_peer, -1))

        def mask_total(index, total):
            streams = ((generate_keystream(seed, 2**63 + index, 64), sign) for seed, sign in masks)
            mask = sum(sign * int.from_bytes(data, "little") for data, sign in streams)
            return (((total << 256) + mask) % 2**512).to_bytes(64, "little")

        totals = [1, self.bound] if self.parameters.get("sizing") else [1, 1]
        response = {"totals": b"".join(mask_total(*item) for item in enumerate(totals))}
        if self.parameters.get("sizing"):
            return response
        scaled = FULL_SCALE / struct.unpack("<d", self.parameters["bounds"])[0]
        fraction = scaled % 1 * 2 ** (30 - self.parameters["site_count"].bit_length())
        parts = [int(scaled), round(fraction)] if self.has_fractions else [round(scaled)]
        words = np.repeat(np.array(parts, "i8"), self.value_count)
        for seed, sign in masks:
            tiles = range(words.size // TILE_WORDS + 1)
            data = b"".join(generate_keystream(seed, tile, 4 * TILE_WORDS) for tile in tiles)
            words += sign * np.frombuffer(data, "<u4", words.size).astype("i8")
        return response | {"values": words.astype("<u4").tobytes()}

    def _reveal_shares(self, request):
        shares = [self.peer_shares.get(index, bytes(64)) for index in range(len(self.group))]
        pairs = zip(shares, request["survivors"], strict=True)
        return {
            "shares": b"".join(
                share_pair[32:] if is_survivor else share_pair[:32]
                for share_pair, is_survivor in pairs
            )
        }
