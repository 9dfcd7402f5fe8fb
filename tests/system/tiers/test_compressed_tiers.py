import json

import numpy as np


def test_leaf_requests_compression_of_root_from_its_sites(make_tree):
    tree = make_tree({"x": "ab"}, direct="c")
    model = {"w": np.zeros(1024, np.float32), "buffer": np.zeros(100, np.float32)}
    brokers = tree.start(model, rounds=2, compression="bf16", buffers=["buffer"])

    def handle_task(site, task):
        step = np.float32(
            {"a": 1, "b": 2, "c": 6}[site] * (1 + 2**-10)
        )  # bf16 drops the 2**-10 term
        task.reply({name: values + step for name, values in task.params.items()})

    for site in tree.start_sites(handle_task):
        site.result(timeout=60)
    brokers["root"].wait()
    saved = tree.root.load_model()
    assert (set(saved["w"]), set(saved["buffer"])) == ({6}, {6 * (1 + 2**-10)})
    for site, federation in tree.site_federations.items():
        log = federation.get_kit_path(site).with_suffix(".kit.sent.jsonl").read_text().splitlines()
        assert json.loads(log[0])["bytes"] == 4 * (4 + 512) + 400
