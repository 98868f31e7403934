"""Runs TFF's `worker_binary` for exactly as long as it is needed.

TFF's own launcher leaves the worker to a `__del__`, so it can outlive Python. The worker listens
on every network interface, without authentication.
"""

import contextlib
import functools
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
import portpicker
import tensorflow_federated as tff

# The shell ends the worker when its input closes, which it does however Python dies.
_GUARD = '"$@" </dev/null & read -r _; kill -9 $!; wait'
_CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", 2_000_000_000),
    ("grpc.max_receive_message_length", 2_000_000_000),
    ("grpc.enable_http_proxy", 0),
]
_START_SECONDS = 120


@contextlib.contextmanager
def execution_context(threads: int) -> Iterator[Any]:
    """Yields a TFF context, which starts a worker when it first runs a computation."""
    with contextlib.ExitStack() as running:
        worker = functools.cache(lambda: running.enter_context(_worker(threads)))

        def executor(cardinalities: dict[Any, int]) -> Any:
            port, channel = worker()
            # TFF comes back here after a lost connection, and would retry for ever.
            _await(port, 1, "has stopped; it may have run out of memory")
            remote = tff.framework.RemoteExecutor(tff.framework.RemoteExecutorGrpcStub(channel))
            remote.set_cardinalities({tff.CLIENTS: 0, **cardinalities})
            return remote

        yield tff.framework.SyncExecutionContext(
            tff.framework.ResourceManagingExecutorFactory(executor),
            compiler_fn=_compile,
            transform_args=tff.tensorflow.transform_args,
            transform_result=tff.tensorflow.transform_result,
        )


def _compile(computation: Any) -> Any:
    """The worker has no secure sums, so plain ones with the same bounds take their place."""
    plain = tff.backends.test.replace_secure_intrinsics_with_bodies(computation)
    return tff.backends.native.desugar_and_transform_to_native(plain)


@contextlib.contextmanager
def _worker(threads: int) -> Iterator[tuple[int, Any]]:
    """Yields the port of a new worker, and a channel to it."""
    binary, port = (
        Path(tff.__file__).parent / "data" / "worker_binary",
        portpicker.pick_unused_port(),
    )
    command = [str(binary), f"--port={port}", f"--max_concurrent_computation_calls={threads}"]
    with (
        subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "sh", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C must not reach the shell before it has done its job.
        ),
        grpc.insecure_channel(f"127.0.0.1:{port}", _CHANNEL_OPTIONS) as channel,
    ):
        _await(port, _START_SECONDS, "did not start")
        # TFF would start a thread to watch the channel, which can raise when the channel closes.
        channel.subscribe = lambda *args, **kwargs: None
        yield port, channel


def _await(port: int, seconds: float, failure: str) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.05)
    raise ConnectionError(f"TFF's worker {failure}")
