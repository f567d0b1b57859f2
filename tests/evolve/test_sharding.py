import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


@pytest.mark.parametrize("processes", [1, 2])
def test_four_devices_give_the_same_numbers(processes):
    port = free_port()
    # A proxy would carry the processes' messages away from the loopback interface.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    runs = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.evolve.sharded", *[port, str(rank)] * (processes - 1)],
            cwd=Path(__file__).parents[2],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(processes)
    ]
    try:
        for run in runs:
            output = run.communicate(timeout=600)[0]
            assert run.returncode == 0, output
            assert "same" in output
    finally:
        for run in runs:
            run.kill()
