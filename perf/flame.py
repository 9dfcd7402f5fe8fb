"""Profiles the broker with perf during one benchmark workload, and draws a flame graph."""

import argparse
import collections
import subprocess
import sys
from pathlib import Path

from perf.cases import WORKLOADS
from perf.harness import BUILD, ChildProcess, Trial, enter_network_namespace
from perf.session import Session
from perf.systems.fedmq_system import FedmqSystem
from perf.workload import Workload

FLAMEGRAPH_SCRIPT = "/usr/share/perl5/Devel/NYTProf/flamegraph.pl"
GRAPH_PATH = BUILD / "flame.svg"
PROFILE_PATH = BUILD / "flame.data"


def collapse_stacks(samples: str) -> str:
    """Converts the output of `perf script` to one line per distinct stack, with its count."""
    stacks: collections.Counter[str] = collections.Counter()
    for sample in samples.strip().split("\n\n"):
        thread, *frames = sample.splitlines()
        functions = [frame.split(maxsplit=1)[1] for frame in reversed(frames)]
        stacks[";".join([thread.strip(), *functions])] += 1
    return "".join(f"{stack} {count}\n" for stack, count in stacks.items())


def create_flame_graph(trial: Trial, workload: Workload, profile: Path) -> str:
    """Writes perf's samples to profile, and returns the graph as SVG."""
    profilers = []

    def start_profiler(trial: Trial, broker: ChildProcess) -> None:
        # libzmq and libsodium are built without frame pointers, so unwinding needs DWARF.
        command = ["perf", "record", "--no-buildid-cache", "--freq", 499, "--call-graph", "dwarf"]
        options = ["--output", profile, "--pid", broker.pid]
        profilers.append(trial.start_process("perf", *command, *options))
        trial.wait_until(lambda: profile.exists() and profile.stat().st_size, f"data in {profile}")

    profile.unlink(missing_ok=True)
    FedmqSystem(before_rounds=start_profiler).run_workload(trial, workload)
    trial.wait_for_exit(*profilers)
    command = ["perf", "script", "--input", str(profile), "--fields", "comm,ip,sym", "--no-inline"]
    stacks_path = trial.directory / "stacks"
    stacks_path.write_text(collapse_stacks(subprocess.check_output(command, text=True)))
    title = f"fedmq broker, {workload.site_count} sites, {workload.model_bytes:,} bytes"
    return trial.run_process("graph", "perl", FLAMEGRAPH_SCRIPT, "--title", title, stacks_path)


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev flame", description=__doc__)
    parser.add_argument("workload", nargs="?", choices=WORKLOADS, default="4x100MB")
    workload = WORKLOADS[parser.parse_args().workload]
    enter_network_namespace()
    session = Session([])
    with session.open_trial(f"{workload} under perf") as trial:
        GRAPH_PATH.write_text(create_flame_graph(trial, workload, PROFILE_PATH))
        print(f"wrote {GRAPH_PATH}; for details, run `perf report -i {PROFILE_PATH}`")
    return 1 if session.failures else 0


if __name__ == "__main__":
    sys.exit(main())
