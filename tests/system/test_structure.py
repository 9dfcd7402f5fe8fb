"""The structure that docs/architecture.md describes."""

import json
import shutil
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from scipy.sparse import lil_array
from scipy.sparse.csgraph import connected_components

from support import BUILD, ROOT

PRODUCT_DIRECTORIES = "broker", "cli", "common", "python", "tunnel", "worker"
MAX_CYCLE_FILE_COUNT = 4


def list_product_objects():
    """Maps each object file to its source."""
    objects = {}
    for command in json.loads((BUILD / "compile_commands.json").read_text()):
        source = Path(command["file"])
        if any(source.is_relative_to(ROOT / name) for name in PRODUCT_DIRECTORIES):
            objects[str(Path(command["directory"], command["output"]))] = source.relative_to(ROOT)
    return objects


def test_no_call_cycle_spans_more_than_four_files(processes):
    objects = list_product_objects()
    indexes = {path: index for index, path in enumerate(objects)}
    definitions, references = {}, []
    for line in processes.run("nm", "-AgP", *objects).stdout.splitlines():
        path, symbol, kind = line.split()[:3]
        if kind == "U":
            references.append((indexes[path.rstrip(":")], symbol))
        else:
            definitions[symbol] = indexes[path.rstrip(":")]
    graph = lil_array((len(objects), len(objects)))
    for caller, symbol in references:
        if symbol in definitions:
            graph[caller, definitions[symbol]] = 1
    assert graph.nnz > len(objects)

    cycles = defaultdict(list)
    _, labels = connected_components(graph, connection="strong")
    for source, label in zip(objects.values(), labels, strict=True):
        cycles[label].append(str(source))
    assert [files for files in cycles.values() if len(files) > MAX_CYCLE_FILE_COUNT] == []


@pytest.mark.parametrize(
    ("source", "header", "expected_message"),
    [
        ("broker/core/job.c", "broker/transport/transport.h", "broker/core/ may not include"),
        ("common/log.c", "../worker/admin.h", "common/ may not include worker/admin.h"),
        ("broker/server/broker.c", "broker/core/internal.h", "is private to broker/core/"),
    ],
)
def test_lint_rejects_include_against_layering(
    source, header, expected_message, processes, tmp_path
):
    for name in *PRODUCT_DIRECTORIES, "docs":
        shutil.copytree(ROOT / name, tmp_path / name)
    command = sys.executable, ROOT / "tests/lint/check_layering.py", tmp_path
    processes.run(*command)
    with (tmp_path / source).open("a") as file:
        file.write(f'#include "{header}"\n')
    assert expected_message in processes.run(*command, code=1).stderr
