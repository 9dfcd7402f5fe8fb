"""Valid and invalid partial sums, encoded as docs/protocol.md specifies."""

import contextlib
import struct

import numpy as np
import pytest

from support import wire

MODEL = {"d": np.zeros(1), "f": np.zeros(1, np.float32), "u": np.zeros(1, np.uint8)}


def encode_sums(d=(1.5, 3), f=8.0, u=12):
    """The defaults give means of 3, 2 and 3 with a weight of 4."""
    sections = struct.pack("<2d", *d), struct.pack("<d", f * 2.0**512), u.to_bytes(16, "little")
    return b"".join(section.ljust(256, b"\0") for section in sections)


def send_partial(client, payload=None, weight=4.0, metrics=None, **overrides):
    payload = encode_sums() if payload is None else payload
    partial = {"sites": 2, "terms": 2, "exact_weight": (4 << 1088).to_bytes(152, "little")}
    keys = {"tensors": [["sums", "U8", len(payload)]], "weight": weight, "metrics": metrics}
    return client.send_result(client.receive_task(), payload, partial=partial | overrides, **keys)


INVALID_PARTIALS = [
    ({"payload": encode_sums(f=np.nan)}, 'tensor "f": the sum of value 0 is NaN'),
    ({"payload": encode_sums(f=1e60)}, "too large for its weight"),
    ({"payload": encode_sums(d=(np.inf, np.nan))}, 'tensor "d"'),
    ({"payload": encode_sums(d=(0.5, 1e300))}, 'tensor "d"'),
    ({"payload": encode_sums(u=4 * 255 + 1)}, 'tensor "u"'),
    ({"payload": encode_sums()[:512]}, "does not fit the model"),
    ({"sites": 3}, "the partial counts 3 sites, and the leaf has 2"),
    ({"terms": 3}, "more terms than sites"),
    ({"terms": 0}, "do not agree"),
    ({"weight": 5.0}, "do not agree"),
    ({"fraction_bits": 2**40}, "do not agree"),
    ({"weight": 1e300}, "the weight is 1e+300"),
    ({"weight": np.nan}, "the weight is nan"),
    ({"exact_weight": b""}, "exact_weight"),
    ({"metrics": {"m": 1}}, "an item for each metric"),
    ({"metrics": {"m": 1}, "senders": [{"sites": 1, "weight": -1}]}, "a metric: the weight"),
]


def test_accepts_only_valid_partial_from_leaf(make_tree, cleanup):
    tree = make_tree({"x": "bc"}, direct="a")
    tree.root.write_model(MODEL)
    job = tree.root.write_job(rounds=len(INVALID_PARTIALS) + 1, min_sites=3, quorum=1)
    tree.root.start_broker(job)

    def connect(name, **hello):
        client = wire.Client(wire.read_kit(tree.root.get_kit_path(name)))
        return cleanup.enter_context(contextlib.closing(client)).send_hello(**hello)

    with pytest.raises(wire.SessionClosed, match="a is not enrolled as a leaf") as raised:
        connect("a", leaf=True)
    assert raised.value.code == wire.DENIED
    site, leaf = connect("a"), connect("x", leaf=True)
    leaf.receive("joined")
    leaf.send("census", connected=2, seen=2)
    for overrides, cause in INVALID_PARTIALS:
        ack = send_partial(leaf, **overrides)
        assert ack.get("code") == wire.REFUSED and cause in ack["text"], overrides
        assert "code" not in site.send_result(site.receive_task(), bytes(13))
    ack = send_partial(site)
    assert (ack["code"], ack["text"]) == (wire.REFUSED, "only a leaf may send a partial")
    assert "code" not in send_partial(leaf)
    leaf.receive("end")
    saved = tree.root.load_model()
    assert [saved[name].item() for name in "dfu"] == [3, 2, 3]
    assert [line["accepted"] for line in tree.root.read_history()] == [1] * len(
        INVALID_PARTIALS
    ) + [2]
