"""Builds with scikit-build-core, then bundles the shared libraries with auditwheel.

auditwheel gives each library a unique soname, so our libzmq and libsodium do not conflict with
those that pyzmq or PyNaCl load into the same process.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import (
    build_sdist,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
)

__all__ = [
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
]


def build_wheel(
    wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None
) -> str:
    with tempfile.TemporaryDirectory() as build_directory:
        unrepaired_wheel = Path(
            build_directory, build.build_wheel(build_directory, config_settings)
        )
        output_directory = Path(build_directory, "repaired")
        command = [
            sys.executable,
            "-m",
            "auditwheel",
            "repair",
            "--wheel-dir",
            str(output_directory),
        ]
        subprocess.run([*command, str(unrepaired_wheel)], check=True)
        (wheel,) = output_directory.iterdir()
        shutil.copy(wheel, wheel_directory)
        return wheel.name
