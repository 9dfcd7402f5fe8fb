#!/usr/bin/env python3
"""Fails if an #include contradicts the table of layers in docs/architecture.md."""

import graphlib
import re
import sys
from pathlib import Path

PRODUCT_DIRECTORIES = "broker", "cli", "common", "python", "tunnel", "worker"
PUBLIC_HEADERS = {
    "fedmq.h": "worker/include/fedmq.h",
    "fedmq_types.h": "common/include/fedmq_types.h",
}


def read_layers(root):
    """Maps the directory of each layer to the directories that it may include from."""
    section = (
        (root / "docs/architecture.md").read_text().split("\n## Layers\n")[1].split("\n## ")[0]
    )
    rows = re.findall(r"^\| `(\S+/)` \|.*\|(.*)\|$", section, re.MULTILINE)
    return {layer: re.findall(r"`(\S+/)`", dependencies) for layer, dependencies in rows}


def find_layer(path, layers):
    return max((layer for layer in layers if path.startswith(layer)), key=len, default=None)


def find_violations(root):
    layers = read_layers(root)
    graphlib.TopologicalSorter(layers).prepare()  # raises CycleError
    sources = [path for name in PRODUCT_DIRECTORIES for path in (root / name).rglob("*.[ch]")]
    for source in sorted(sources):
        name = source.relative_to(root).as_posix()
        layer = find_layer(name, layers)
        if not layer:
            yield f"{name}: its directory is not in the table of layers"
            continue
        for header in re.findall(r'^\s*#\s*include\s*["<](.*?)[">]', source.read_text(), re.M):
            header = PUBLIC_HEADERS.get(header, header)
            paths = [path.resolve() for path in (source.parent / header, root / header)]
            if not (path := next(filter(Path.is_file, paths), None)):
                continue
            header = path.relative_to(root).as_posix()
            header_layer = find_layer(header, layers)
            if path.name == "internal.h" and header_layer != layer:
                yield f"{name}: {header} is private to {header_layer}"
            elif header_layer not in (layer, *layers[layer]):
                yield f"{name}: {layer} may not include {header}"


if __name__ == "__main__":
    root = Path(sys.argv[1] if len(sys.argv) > 1 else ".").resolve()
    sys.exit("\n".join(find_violations(root)) or None)
