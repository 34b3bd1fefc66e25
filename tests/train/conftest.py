import os
import subprocess
import sys

import pytest


@pytest.fixture
def launch_cli():
    """Return a function that starts the CLI in a subprocess, which is killed after the test."""
    processes = []

    def launch_process(arguments, *, device_count=4, command_prefix=(), variables=None):
        environment = {
            **os.environ,
            **(variables or {}),
            "JAX_NUM_CPU_DEVICES": str(device_count),
            # These processes are killed during writes, so they must not write to shared caches.
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "1e9",
            "PYTHONDONTWRITEBYTECODE": "1",
        }
        command = [*command_prefix, sys.executable, "-m", "tests.tiny", *map(str, arguments)]
        processes.append(
            subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)
        )
        return processes[-1]

    yield launch_process
    for process in processes:
        process.kill()
        process.wait()
        process.stderr.close()
