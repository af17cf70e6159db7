"""Runs `lsm` as a user does, in a process of its own."""

import re
import subprocess
import sys
import time
from pathlib import Path

from landslide_lsm.cli.app import LOG_INTERVAL_S

LSM = Path(sys.executable).with_name("lsm")
PROGRESS_LINE = re.compile(r"^\w[\w .]*(: \d+%, about .* left)?\n", re.MULTILINE)


def run_with_empty_stderr(*command, cwd=None):
    """Run a command that must succeed and write nothing to stderr, and return its stdout.

    Our own progress log is allowed: one line for each `LOG_INTERVAL_S` that the command takes.
    """
    start_s = time.monotonic()
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd)
    other_text, progress_line_count = PROGRESS_LINE.subn("", process.stderr)
    assert other_text == "", process.stderr
    assert progress_line_count <= (time.monotonic() - start_s) / LOG_INTERVAL_S, process.stderr
    assert process.returncode == 0, process.stdout
    return process.stdout
