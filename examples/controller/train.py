"""A site for flow.py and flow.c: linear regression on its own noisy samples.

usage: train.py KIT
"""

import sys

import numpy as np

import fedmq

with fedmq.Worker(sys.argv[1]) as worker:
    random = np.random.default_rng(list(worker.site.encode()))
    x = random.normal(size=(200, 3))
    y = x @ [1.0, 2.0, 3.0] + random.normal(scale=0.1, size=len(x))
    for task in worker:
        w = task.params["w"]
        residual = x @ w - y
        if task.name == "evaluate":
            task.reply(weight=len(x), metrics={"loss": np.mean(residual**2)})
        else:
            task.reply({"w": w - task.config["lr"] * x.T @ residual / len(x)}, weight=len(x))
