"""Runs `swat-tf` in a process of its own."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import psutil

PROGRAM = Path(sys.executable).with_name("swat-tf")


def run(*arguments):
    line = [PROGRAM, *map(str, arguments), "--json"]
    return json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)


@contextlib.contextmanager
def serving(folder):
    """Yields the server's process and its two addresses."""
    command = [PROGRAM, "serve", folder, "--rest-port=0", "--grpc-port=0", "--name=model"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield psutil.Process(server.pid), *(server.stdout.readline().split()[1] for _ in range(2))
        finally:
            server.terminate()


def peak_gigabytes(*arguments):
    """Through a small process, because a child's peak starts at the size of its parent."""
    launcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    line = [sys.executable, "-c", launcher, PROGRAM, *map(str, arguments)]
    return int(subprocess.check_output(line)) * 1024 / 1e9
