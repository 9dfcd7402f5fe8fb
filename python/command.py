#!/usr/bin/env python
"""Executes the fedmq binary that is bundled in the package, without importing the package."""

import importlib.util
import os
import signal
import sys

package_spec = importlib.util.find_spec("fedmq")
assert package_spec and package_spec.origin

# Python sets these signals to SIG_IGN, which execv would preserve.
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
os.execv(os.path.join(os.path.dirname(package_spec.origin), "bin", "fedmq"), sys.argv)
