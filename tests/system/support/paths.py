"""Paths of the source tree and the build under test."""

import os
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
BUILD = ROOT / os.environ.get("FEDMQ_BUILD", "build/sanitized")
FEDMQ = BUILD / "fedmq"
PYTHON = BUILD / "python/python"  # imports this build's fedmq

# A program that loads a sanitized library must be sanitized too.
_SANITIZERS = re.search(r"FEDMQ_SANITIZE:\w+=(.*)", (BUILD / "CMakeCache.txt").read_text())[1]
SANITIZER_FLAG = _SANITIZERS and f"-fsanitize={_SANITIZERS}"
