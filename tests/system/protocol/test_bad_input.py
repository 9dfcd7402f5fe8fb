"""Each rejection names its cause, and neither stops the broker nor changes the model."""

import json
import os
import re

import msgpack
import numpy as np

from support import wire
from support.wire import DENIED, INVALID, REFUSED, RESTARTED, pack_message


def make_nested_list(depth):
    return [make_nested_list(depth - 1)] if depth else 0


MALFORMED_MESSAGES = [
    (b"", INVALID, "the msgpack is truncated"),
    (pack_message("ping")[:-1], INVALID, "the msgpack is truncated"),
    (pack_message("ping") + b"\0", INVALID, "trailing bytes follow the msgpack"),
    (msgpack.packb([1]), INVALID, 'a map with a "type"'),
    (b"\x81\xa4type\xa1\xff", INVALID, 'a map with a "type"'),
    (b"\xdd\xff\xff\xff\xff", INVALID, "more than 3000000 values"),
    (pack_message("ping", x=make_nested_list(16)), INVALID, "nested more than 16 deep"),
    (pack_message("dance"), INVALID, 'unknown message type "dance"'),
    (pack_message("update", run="one"), INVALID, '"run" must be a whole number'),
    (pack_message("update"), INVALID, 'needs the "run" and "assignment"'),
    (b"\xc1", INVALID, "a chunk is out of order"),
    (pack_message("abort", job="job"), DENIED, "needs an admin's kit, and a is a site"),
    (pack_message("finish"), DENIED, "needs an admin's kit, and a is a site"),
]


def test_closes_session_on_malformed_message(harness):
    for frame, code, cause in MALFORMED_MESSAGES:
        a = harness.join_job("a")
        a.receive("joined")
        a.control.send(frame)
        with wire.expect_close(code, cause):
            a.receive()
    harness.assert_round_succeeds()


def test_rejects_invalid_hello(harness):
    for hello, code, cause in [
        ({"version": 2}, INVALID, "speaks protocol version 1, and this client version 2"),
        ({"ciphers": ["rot13"]}, INVALID, "no cipher in common"),
        ({"kind": "unknown"}, INVALID, "must be worker, controller or admin"),
        ({"job": "../x"}, INVALID, "job name"),
        ({"kind": "controller", "job": "job"}, DENIED, "needs an admin's kit, and a is a site"),
    ]:
        with wire.expect_close(code, cause):
            harness.join_job("a", **hello)
    a = harness.connect("a")
    a.send("ping")
    with wire.expect_close(RESTARTED, 'must start with "hello"'):
        a.receive()
    harness.assert_round_succeeds()


def test_denies_admin_requests_and_other_sites_status_to_site(harness):
    a, a_task, b, b_task = harness.start_round()
    site_as_admin = harness.join_job("a", kind="admin")
    calls = "abort resume delete submit check history load get put save start finish select merge"
    for call in calls.split():
        reply = site_as_admin.call(call, job="job", model=1)
        assert reply["code"] == DENIED
        assert reply["text"].startswith("this request needs an admin's kit, and a is a site")
    (job,) = json.loads(site_as_admin.call("status")["json"])["jobs"]
    assert [site["name"] for site in job["sites"]] == ["a"]
    harness.complete_task(a, a_task, 1)
    harness.complete_task(b, b_task, 3)
    harness.assert_model(2)


def test_ignores_user_id_property_in_handshake(harness):
    peer = harness.open_raw_connection(0)
    peer.handshake_curve(harness.read_kit("a"), {b"User-Id": b"admin"})
    peer.send(wire.pack_hello(kind="controller", job="other"))
    close = msgpack.unpackb(peer.receive())
    assert close["code"] == DENIED
    assert "a is a site" in close["text"]


def pack_floats(*values):
    return np.array(values, np.float32).tobytes()


INVALID_UPDATES = [
    ({"tensors": [["w", "F32", 2, 2]]}, r'"w".*\[2, 2\]'),
    ({"tensors": [["w", "I32", 4]]}, r'"w".*I32'),
    ({"tensors": [["v", "F32", 4]]}, r"missing.*w"),
    ({"tensors": [["w", "F33", 4]]}, 'unknown type "F33"'),
    ({"tensors": [["w", "F32", 2], ["v", "F32", 2]]}, '"w" is out of order'),
    ({"tensors": [["w", "F32", 2], ["w", "F32", 2]]}, "used twice"),
    ({"tensors": [["w", "F32", -4]]}, "a whole number, not negative"),
    ({"values": bytes(15)}, '"values" must be binary of the right length'),
    ({"values": pack_floats(0, 0, np.nan, 0)}, '"w": value 2 is NaN'),
    ({"values": pack_floats(0, -np.inf, 0, 0)}, '"w": value 1 is -Inf'),
    ({"weight": -1}, "the weight is -1"),
    ({"weight": float("nan")}, "the weight is nan"),
    ({"weight": 2.0**54}, "must be from 0 to 9007199254740992"),
    ({"model": os.urandom(16)}, "trained from another model"),
]


def test_excludes_invalid_updates(make_harness):
    harness = make_harness(rounds=len(INVALID_UPDATES))
    a, b = harness.join_job("a"), harness.join_job("b")
    for round_number, (keys, cause) in enumerate(INVALID_UPDATES, 1):
        verdict = a.send_result(a.receive_task(), harness.get_expected_bytes(1000), **keys)
        assert verdict["code"] == REFUSED
        assert re.search(cause, verdict["text"])
        assert "code" not in b.send_result(
            b.receive_task(), harness.get_expected_bytes(round_number)
        )
    harness.assert_model(len(INVALID_UPDATES))
    for record, (_, cause) in zip(harness.federation.read_history(), INVALID_UPDATES, strict=True):
        (left_out,) = record["left_out"]
        assert left_out["site"] == "a" and re.search(cause, left_out["cause"])


def test_discards_update_with_nan_in_last_chunk(chunked_harness):
    a, a_task, b, b_task = chunked_harness.start_round(bulk=True)
    verdict = a.send_result(
        a_task, chunked_harness.get_expected_bytes(1000)[:-4] + pack_floats(np.nan)
    )
    assert verdict["code"] == REFUSED
    assert f"value {len(chunked_harness.initial) - 1} is NaN" in verdict["text"]
    chunked_harness.complete_task(b, b_task, 3)
    chunked_harness.assert_model(3)


def test_closes_session_on_invalid_pull(chunked_harness):
    b = chunked_harness.join_job("b")
    valid_pull = {"stream": 1, "key": bytes(32), "limit": wire.TILE, "chunk": wire.TILE}
    for keys, cause in [
        ({"key": bytes(31)}, '"key" must be binary of the right length'),
        ({"limit": 1 << 40}, '"received" or "limit" is out of range'),
        ({"received": 1}, '"received" or "limit" is out of range'),
        ({"chunk": 2 << 20}, "up to 1 MiB"),
    ]:
        a = chunked_harness.join_job("a")
        a.send("pull", transfer=a.receive_task()["transfer"], **{**valid_pull, **keys})
        with wire.expect_close(INVALID, cause):
            a.receive()
    b.close()
    chunked_harness.assert_round_succeeds()
