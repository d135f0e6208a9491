"""Importing raysweep on an unsupported platform."""

import subprocess
import sys


def test_windows_gets_one_line_that_points_to_wsl():
    code = "import signal, sys; del signal.SIGHUP; sys.platform = 'win32'; from raysweep.cli import main"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert "Install it in WSL" in line
