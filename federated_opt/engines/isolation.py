"""Starts TFF's worker out of the network's reach, or refuses where the system forbids that."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from federated_opt.core.errors import InputError

_LAUNCHER = [sys.executable, "-I", "-S", str(Path(__file__).with_name("launcher.py"))]


@functools.cache
def is_available() -> bool:
    """Returns whether the system lets the launcher make a network namespace."""
    return subprocess.run(_LAUNCHER, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0


def may_launch() -> bool:
    """Returns whether a worker would open no port, or the user accepts that it does."""
    return is_available() or os.environ.get("FEDOPT_OPEN_PORT") == "1"


def check() -> None:
    """Refuses to open a port that the user has not accepted."""
    if not may_launch():
        raise InputError(
            "This system forbids network namespaces, so TFF's worker would listen on all network "
            "interfaces, without authentication. Use the local engine, allow user namespaces, or "
            "accept the open port with the environment variable FEDOPT_OPEN_PORT=1."
        )


@contextlib.contextmanager
def launched(command: Sequence[str]) -> Iterator[tuple[subprocess.Popen[str], str]]:
    """Yields the launcher of a running worker, and the path of a Unix socket that leads to it."""
    check()
    network = "closed" if is_available() else "open"
    with contextlib.ExitStack() as stack:
        # Only this user may enter the folder.
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="fedopt-"))
        stack.callback(os.close, descriptor := os.open(folder, os.O_PATH))
        launcher = subprocess.Popen(
            [*_LAUNCHER, network, f"{folder}/worker", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # Ctrl-C must not reach the launcher before it has cleaned up.
        )
        stack.enter_context(launcher)
        assert launcher.stdout is not None
        if (answer := launcher.stdout.readline().strip()) != "ready":
            raise ConnectionError(f"TFF's worker did not start ({answer or 'it never answered'})")
        # Closing the pipe is not enough while a fork of this process holds it open.
        stack.callback(launcher.communicate, "\n")
        # The folder's own path may be longer than the 108 bytes that a socket's address holds.
        yield launcher, f"/proc/self/fd/{descriptor}/worker"
