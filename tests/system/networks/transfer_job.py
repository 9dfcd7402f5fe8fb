"""A job whose result proves that every byte arrived at the correct offset."""

import numpy as np

from support.processes import wait_until
from support.proxies import is_listening

SITE = """
import logging, sys
import fedmq

logging.basicConfig(level=logging.INFO)
with fedmq.Worker() as worker:
    for task in worker:
        task.reply({"w": task.params["w"] + float(sys.argv[1])}, weight=1)
"""


def make_values(model_bytes):
    return (np.arange(model_bytes // 4) % 1000003).astype(np.float32)


def start_broker(federation, job=None, **options):
    broker = federation.start_broker(job, **options)
    wait_until(lambda: is_listening(federation.tunnel_port), "the tunnel's port")
    return broker


def write_job(federation, model_bytes, **settings):
    federation.write_model({"w": make_values(model_bytes)})
    return federation.write_job(**settings)


def start_site(federation, name, step, address, **env):
    return federation.start_site(name, SITE, step, env={"FEDMQ_ADDRESS": address, **env})


def assert_added(federation, model_bytes, step):
    assert np.array_equal(federation.load_model()["w"], make_values(model_bytes) + step)
