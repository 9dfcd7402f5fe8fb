"""A worker without a job name, below a leaf."""

import numpy as np
import pytest

import fedmq
from support import wait_until

MODEL = {"w": np.zeros(2, np.float32)}


def test_unnamed_worker_serves_only_admin_jobs(make_tree, tmp_path, caplog):
    tree = make_tree({"x": "ab"})
    tree.root.start_broker()
    leaf = tree.leaves["x"].start_broker()
    tree.root.run_admin("site", "add", "ada", "--role", "researcher")
    with fedmq.Admin(tmp_path / "ada.kit") as researcher:
        researcher.submit({"name": "research", "rounds": 1, "min_sites": 1}, MODEL)
    assert tree.connect("a", "research").next_task(20).job == "research"

    unnamed_worker = tree.connect("b", None)
    wait_until(lambda: "job research belongs to a researcher" in caplog.text)
    leaf.restart()
    with pytest.raises(fedmq.TimedOut):
        unnamed_worker.next_task(3)
    with fedmq.Admin(tree.root.admin_kit) as admin:
        admin.submit({"name": "official", "rounds": 1, "min_sites": 1}, MODEL)
    assert unnamed_worker.next_task(20).job == "official"
