"""The best model, when a site below a leaf has no valid metric."""

import math

import numpy as np
import pytest


@pytest.mark.parametrize("fails", [False, True])
def test_partial_evaluation_below_leaf_does_not_improve_best_model(make_tree, fails):
    tree = make_tree({"x": "ab"}, direct="c")
    brokers = tree.start({"w": np.zeros(1)}, rounds=3, minimize="loss")

    def handle_task(site, task):
        if task.name == "train":
            task.reply({"w": task.params["w"] + 1})
        elif site != "a":
            task.reply(metrics={"loss": 0})
        elif task.round == 3 and fails:
            task.fail("out of memory")
        else:
            task.reply(weight=50, metrics={"loss": [9, 8, math.nan][task.round - 1]})

    for future in tree.start_sites(handle_task):
        future.result(timeout=60)
    brokers["root"].wait()
    assert tree.root.load_model(name="best")["w"] == 2
