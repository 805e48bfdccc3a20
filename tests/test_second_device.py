"""The GPU's tests, on a stand-in device. That changes torch for good, so they get a process."""

import os
import re
import subprocess
import sys
from pathlib import Path


def test_the_gpu_tests_pass_on_a_stand_in_device():
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "--noconftest", "--tb=short", "tests/test_gpu.py"],
        cwd=Path(__file__).parents[1],
        env={**os.environ, "SOFTPROMPT_STAND_IN": "quick"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"\d+ passed", result.stdout)
    assert "skipped" not in result.stdout
