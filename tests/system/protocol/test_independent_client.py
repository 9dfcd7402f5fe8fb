"""A client written only from docs/protocol.md interoperates with the broker."""

import json
import struct

import numpy as np
import pytest

from support import wire

pytestmark = pytest.mark.core


def test_completes_inline_rounds_with_mixed_dtypes(federation):
    model = {"z": np.array([5], np.int64), "b": np.zeros(2, "f4"), "a": np.ones((1, 2), "f2")}
    federation.write_model(model)
    job = federation.write_job(min_sites=1, rounds=2, config={"lr": 0.5})
    broker = federation.start_broker(job, exit_when_done=True)
    site = wire.Client(wire.read_kit(federation.get_kit_path("a"))).send_hello()
    for round_number in 1, 2:
        task = site.receive_task()
        assert task["tensors"] == [["z", "I64", 1], ["b", "F32", 2], ["a", "F16", 1, 2]]
        assert (task["name"], task["round"]) == ("train", round_number)
        assert json.loads(task["config"]) == {"lr": 0.5}
        trained = [value + 1 for value in struct.unpack("<q2f2e", site.download(task))]
        verdict = site.send_result(task, struct.pack("<q2f2e", *trained), metrics={"loss": 0.25})
        assert "code" not in verdict
    assert site.receive("end") == {"type": "end"}
    site.close()
    broker.wait()
    saved = {name: values.tolist() for name, values in federation.load_model().items()}
    assert saved == {"z": [7], "b": [2, 2], "a": [[3, 3]]}
    assert federation.read_history()[-1]["metrics"] == {"loss": 0.25}


@pytest.mark.parametrize("cipher", wire.CIPHERS)
def test_completes_chunked_round_on_both_channels(chunked_harness, cipher):
    try:
        a = chunked_harness.join_job("a", bulk=True, ciphers=[cipher])
    except wire.SessionClosed:
        assert f"with {cipher}" not in chunked_harness.broker.stderr
        assert cipher != "xchacha20poly1305"
        pytest.skip(f"this libsodium or this CPU has no {cipher}")
    b = chunked_harness.join_job("b", ciphers=[cipher])
    assert a.welcome["cipher"] == cipher
    chunked_harness.complete_task(a, a.receive_task(), 1)
    chunked_harness.complete_task(b, b.receive_task(), 3)
    chunked_harness.assert_model(2)


def test_resumes_upload_after_reconnect_and_counts_it_once(chunked_harness):
    a, task, b, b_task = chunked_harness.start_round()
    payload = chunked_harness.get_expected_bytes(1)
    transfer = a.send_update(task, payload)
    stream = a.receive_pull()
    while stream.offset < stream.limit:
        a.send_chunk(stream.seal(payload))
    a.receive("credit")

    a = chunked_harness.join_job("a", job="job", rejoining=True)
    assert a.receive_task()["assignment"] == task["assignment"]
    a.send_update(task, payload, transfer=transfer)
    stream = a.receive_pull()
    assert stream.offset > 0
    assert "code" not in a.upload(payload, stream)
    assert "code" not in a.send_result(task, chunked_harness.get_expected_bytes(100))
    chunked_harness.complete_task(b, b_task, 3)
    chunked_harness.assert_model(2)


def test_admin_fetches_model(chunked_harness):
    chunked_harness.start_round()
    admin = chunked_harness.join_job("admin", kind="admin")
    handle = admin.call("load", job="job")["model"]["handle"]
    assert admin.download(admin.call("get", model=handle)) == chunked_harness.get_expected_bytes(0)
