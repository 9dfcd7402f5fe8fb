"""Python sites with results that a test can compute exactly."""

import textwrap

STEP = {"a": 1, "b": 2, "c": 4, "d": 8}
WEIGHT = {"a": 1, "b": 1, "c": 2, "d": 4}

_SOURCE = """
import os, time
import fedmq

site, step, weight = {site!r}, {step}, {weight}

def wait_for_file(path):
    print("blocked", flush=True)
    while not os.path.exists(path):
        time.sleep(0.005)

with fedmq.Worker(os.environ["FEDMQ_KIT"], job={job!r}) as worker:
    print("connected", flush=True)
    for task in worker:
        print(task.name, task.round, flush=True)
{before}
        if task.name == "evaluate":
            level = float(task.params["w"][0])
            task.reply({{}}, weight=weight, metrics={{"level": level, "score": {score}}})
        else:
            trained = {{name: {train} for name, values in task.params.items()}}
            task.reply(trained, weight=weight, metrics={{"loss": step}})
"""


def start_sites(federation, names, before="", train="values + step", score="step", job="job"):
    """Starts sites that add STEP to all values and reply with WEIGHT. Returns them once they are
    connected. `before` is code that runs first in each task; `train` and `score` are
    expressions."""
    sites = {
        name: federation.start_site(
            name,
            _SOURCE.format(
                site=name,
                step=STEP[name],
                weight=WEIGHT[name],
                job=job,
                before=textwrap.indent(textwrap.dedent(before), " " * 8),
                train=train,
                score=score,
            ),
        )
        for name in names
    }
    for site in sites.values():
        site.wait_for_output("^connected$")
    return sites


def compute_mean_step(names):
    return sum(STEP[name] * WEIGHT[name] for name in names) / sum(WEIGHT[name] for name in names)


def get_task_rounds(site, task="train"):
    """Returns the rounds in which `site` received a task named `task`."""
    return [int(line.split()[1]) for line in site.stdout.splitlines() if line.startswith(task)]
