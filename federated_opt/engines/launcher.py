"""A program that runs TFF's worker in a network of its own, behind a Unix socket.

The worker binds every interface and asks for no authentication. In a new network namespace the
only interface is a loopback that no other program shares. Only a process with one thread can make
such a namespace without privileges, so this runs apart and imports only the standard library.

    launcher.py                                 Exits with 0 if the system allows the namespace.
    launcher.py closed|open SOCKET COMMAND...   Runs the worker until any input, or its end.
"""

import contextlib
import ctypes
import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_PR_SET_PDEATHSIG = 1
_START_SECONDS = 120
_CHUNK_BYTES = 2**20

_libc = ctypes.CDLL(None, use_errno=True)


def _isolate() -> None:
    """Moves this process into a network that has only a loopback, or raises `OSError`."""
    # A new user namespace gives an ordinary user the right to do so.
    if _libc.unshare(_CLONE_NEWNET) and _libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _serve(listener: socket.socket, command: list[str]) -> None:
    """Runs the worker, prints a line once it answers, and returns when it has ended."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    worker = subprocess.Popen(
        [*command, f"--port={address[1]}"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
    )

    def end_with_parent() -> None:
        os.read(0, 1)  # The input closes however the parent dies.
        worker.kill()

    _in_background(end_with_parent)
    if _comes_up(worker, address):
        _in_background(_accept, listener, address)
        print("ready", flush=True)
        worker.wait()


def _comes_up(worker: subprocess.Popen[bytes], address: tuple[str, int]) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    while worker.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(address) == 0:
                return True
        time.sleep(0.02)
    return False


def _accept(listener: socket.socket, address: tuple[str, int]) -> None:
    while True:
        outside, inside = listener.accept()[0], socket.create_connection(address)
        inside.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _in_background(_relay, outside, inside)
        _in_background(_relay, inside, outside)


def _relay(source: socket.socket, target: socket.socket) -> None:
    buffer = memoryview(bytearray(_CHUNK_BYTES))
    with contextlib.suppress(OSError):
        while count := source.recv_into(buffer):
            target.sendall(buffer[:count])
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


def _in_background(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


def _launch(network: str, socket_path: str, *command: str) -> None:
    path = Path(socket_path)
    try:
        # The whole path may be longer than the 108 bytes that a socket's address holds.
        short = f"/proc/self/fd/{os.open(path.parent, os.O_PATH)}/{path.name}"
        listener = socket.create_server(short, family=socket.AF_UNIX)
        if network != "open":
            _isolate()
        _serve(listener, list(command))
    finally:
        # A parent that was killed cannot remove its folder.
        path.unlink(missing_ok=True)
        path.parent.rmdir()


if __name__ == "__main__":
    try:
        if sys.argv[1:]:
            _launch(*sys.argv[1:])
        else:
            _isolate()
    except OSError as error:
        print(error)
        sys.exit(1)
