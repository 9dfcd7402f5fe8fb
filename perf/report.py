"""Formats a session's results as a Markdown table and as JSON."""

import collections
import dataclasses
import importlib.metadata
import json
import math
import os
import platform
import re
from pathlib import Path

from perf.session import SYSTEMS, Session
from perf.workload import MB

Rows = list[list[str]]


def format_number(value: float) -> str:
    """Rounds to three significant digits, or to an integer from 100 up. NaN is "failed"."""
    if math.isnan(value):
        return "failed"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_table(rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines) + "\n"


def get_environment() -> dict[str, str]:
    """Returns the processor, the core count and the peers' versions."""
    model_name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": model_name[1] if model_name else platform.machine(),
        "cores": str(len(os.sched_getaffinity(0))),
        **{name: importlib.metadata.version(name) for name in ("flwr", "nvflare", "numpy")},
    }


def _format_duration(seconds: float) -> str:
    if seconds < 1e-5:
        return f"{format_number(seconds * 1e6)} µs"
    return f"{format_number(seconds * 1000)} ms"


def _group_rows_by_case(session: Session) -> dict[str, Rows]:
    rows_by_case: dict[str, Rows] = collections.defaultdict(list)
    for (workload, system), result in session.measurements.items():
        if workload in session.baseline_workloads:
            continue
        rows, title = rows_by_case[str(workload)], SYSTEMS[system].title
        if any(row[0] == title for row in rows):
            title += f", {workload.round_count} rounds"
        cpu, peak = _format_duration(result.cpu_seconds), format_number(result.peak_bytes / MB)
        rows.append([title, _format_duration(result.seconds), f"CPU {cpu}, peak {peak} MB"])
    for target in session.targets:
        bound = f"{'at least' if target.is_minimum else 'at most'} {format_number(target.bound)}"
        status = "" if target.is_met else ", **missed**"
        rows_by_case[target.case].append(
            [target.metric, f"**{format_number(target.value)}**", f"target: {bound}{status}"]
        )
    for timing in session.timings:
        ratio = format_number(timing.seconds / timing.baseline_seconds)
        baseline = f"{ratio} × {timing.baseline} ({_format_duration(timing.baseline_seconds)})"
        rows_by_case[timing.case].append([timing.label, _format_duration(timing.seconds), baseline])
    return rows_by_case


def format_markdown(session: Session) -> str:
    lines = [
        "| Case | System or metric | Value | Server, target or baseline |",
        "|---|---|--:|---|",
    ]
    for case, rows in _group_rows_by_case(session).items():
        lines += [f"| {'' if i else case} | {' | '.join(row)} |" for i, row in enumerate(rows)]
    environment = ", ".join(f"{key}: {value}" for key, value in get_environment().items())
    return "\n".join([*lines, "", environment, ""])


def format_json(session: Session) -> str:
    measurements = [
        {
            "system": system,
            "workload": dataclasses.asdict(workload),
            # Omits NaN, which JSON cannot represent.
            **{key: value for key, value in dataclasses.asdict(result).items() if value == value},
        }
        for (workload, system), result in session.measurements.items()
    ]
    results = {
        "version": 2,
        "environment": get_environment(),
        "measurements": measurements,
        "targets": [
            {**dataclasses.asdict(target), "is_met": target.is_met} for target in session.targets
        ],
        "timings": [dataclasses.asdict(timing) for timing in session.timings],
        "failures": session.failures,
    }
    return json.dumps(results, indent=1) + "\n"
