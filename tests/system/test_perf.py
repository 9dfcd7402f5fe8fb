"""The harness of ./dev bench and ./dev flame, on small workloads and without the peers."""

import json
import textwrap
from xml.etree import ElementTree

import pytest

from support import BUILD, ROOT, require_command

PRELUDE = f"""
import json, pathlib, sys
sys.path.insert(0, {str(ROOT)!r})
from perf import chart, flame, harness, session, workload
from perf.workload import KB, Workload

harness.enter_network_namespace()
session.OUTPUT_DIRECTORY = pathlib.Path.cwd()
benchmark = session.Session(["tcp", "fedmq"])
"""


@pytest.fixture
def run_in_harness(processes):
    """Runs source text in the benchmark's network namespace."""
    require_command("unshare", "--net", "--map-root-user", "true")
    return lambda source: processes.start_python(
        PRELUDE + textwrap.dedent(source), env={"FEDMQ_BUILD": BUILD}
    ).wait()


@pytest.mark.core
def test_times_rounds_and_fails_on_incorrect_mean(run_in_harness):
    child = run_in_harness("""
        case = Workload(3, 200 * KB, tensor_count=4, round_count=8)
        times = [benchmark.measure_system(case, name).round_seconds for name in ("tcp", "fedmq")]
        generate_tensors = workload.generate_tensors
        workload.generate_tensors = lambda case, count: generate_tensors(case, count + 1)
        benchmark.measure_system(Workload(2, 4 * KB, tensor_count=4, round_count=4), "fedmq")
        print(json.dumps([times, benchmark.failures]))
    """)
    times, failures = json.loads(child.stdout)
    assert [len(round_seconds) for round_seconds in times] == [6, 6]
    assert min(map(min, times)) > 0
    assert failures == ["2 × 4 KB on fedmq"]
    assert "incorrect mean in layer.00000" in child.stderr


def test_chart_bar_widths_are_proportional_to_time(run_in_harness):
    child = run_in_harness("""
        chart.get_environment = lambda: dict(cores=2, processor="A & B", flwr=1, nvflare=2)
        for system, seconds in ("fedmq", 0.25), ("flower", 2.0):
            result = harness.Measurement(seconds, round_seconds=[seconds])
            benchmark.measurements[chart.WORKLOADS["8x1MB"], system] = result
        print(chart.format_svg(benchmark))
    """)
    svg = ElementTree.fromstring(child.stdout)
    _card, fedmq_width, flower_width = (float(bar.get("width")) for bar in svg.findall("{*}rect"))
    assert flower_width == 8 * fedmq_width
    assert {"250 ms", "2 s", "8 × fedmq's"} <= set(svg.itertext())


def test_flame_graph_contains_broker_functions(run_in_harness):
    require_command(
        "perf", "record", "--no-buildid-cache", "--call-graph=dwarf", "-o", "/dev/null", "true"
    )
    child = run_in_harness("""
        with benchmark.open_trial("flame") as trial:
            case = Workload(2, 1000 * KB, tensor_count=4, round_count=40)
            print(flame.create_flame_graph(trial, case, trial.directory / "samples"))
    """)
    assert "fedmq_broker_run (" in child.stdout
