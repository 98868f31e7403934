"""Runs TFF's `worker_binary` for exactly as long as it is needed.

TFF's own launcher leaves the worker to a `__del__`, so it can outlive Python. It also leaves the
worker listening on every network interface, which `isolation` prevents.
"""

import contextlib
import functools
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
import tensorflow_federated as tff

from federated_opt.engines import isolation

_CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", 2_000_000_000),
    ("grpc.max_receive_message_length", 2_000_000_000),
    ("grpc.enable_http_proxy", 0),
    # A later worker may get the same path, and must not get this worker's connection.
    ("grpc.use_local_subchannel_pool", 1),
]


@contextlib.contextmanager
def execution_context(threads: int) -> Iterator[Any]:
    """Yields a TFF context, which starts a worker when it first runs a computation.

    Args:
        threads: How many calls of a computation run at once. With -1 there is no limit.
    """
    with contextlib.ExitStack() as running:
        worker = functools.cache(lambda: running.enter_context(_worker(threads)))

        def executor(cardinalities: dict[Any, int]) -> Any:
            launcher, channel = worker()
            # TFF comes back here after a lost connection, and would retry for ever.
            if launcher.poll() is not None:
                raise ConnectionError("TFF's worker has stopped; it may have run out of memory")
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
def _worker(threads: int) -> Iterator[tuple[subprocess.Popen[str], grpc.Channel]]:
    """Yields a process that lives as long as a new worker, and a channel to that worker."""
    binary = Path(tff.__file__).parent / "data" / "worker_binary"
    command = [str(binary), f"--max_concurrent_computation_calls={threads}"]
    with (
        isolation.launched(command) as (launcher, path),
        grpc.insecure_channel(f"unix:{path}", _CHANNEL_OPTIONS) as channel,
    ):
        # TFF would start a thread to watch the channel, which can raise when the channel closes.
        channel.subscribe = lambda *args, **kwargs: None
        yield launcher, channel
