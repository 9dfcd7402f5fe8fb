"""A Python site that returns each model unchanged: python -m perf.programs.echo JOB."""

import sys

import fedmq

if __name__ == "__main__":
    with fedmq.Worker(job=sys.argv[1]) as worker:
        for task in worker:
            task.reply(task.params)
