"""Sets up the command's own process. The library never does this to its user's."""

import ctypes
import importlib
import logging
import os
import platform
import sys
import tempfile

_DEFAULTS = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "GRPC_VERBOSITY": "NONE",
    # TensorFlow leaves oneDNN off on many processors where it is far faster for convolutions.
    "TF_ENABLE_ONEDNN_OPTS": "1",
    # Clients run side by side, which beats splitting each small operation between cores.
    "TF_NUM_INTRAOP_THREADS": "1",
    "TF_ONEDNN_THREADPOOL_USE_CALLER_THREAD": "true",
}
# glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD. Every step frees and allocates the same large
# tensors, which by default go back to the system and return as page faults.
_MALLOC_OPTIONS = {-1: 128 * 2**20, -3: 32 * 2**20}


def show_notes() -> None:
    """Prints the library's warnings as plain lines, each once."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        before = len(seen)
        seen.add(record.getMessage())
        return len(seen) > before

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("Note: %(message)s"))
    handler.addFilter(is_new)
    log = logging.getLogger("federated_opt")
    log.handlers, log.propagate = [handler], False


def load_tensorflow() -> None:
    """Imports TensorFlow, tuned for simulation. Its start-up messages show only if that fails."""
    if "tensorflow" in sys.modules:
        return
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    if platform.libc_ver()[0] == "glibc":
        for option, size in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, size)
    # Some messages come from C++ before any log level applies, so the descriptor is redirected.
    with tempfile.TemporaryFile() as messages:
        original = os.dup(2)
        os.dup2(messages.fileno(), 2)
        try:
            tensorflow = importlib.import_module("tensorflow")
            tensorflow.get_logger().setLevel(logging.ERROR)
            tensorflow.config.list_logical_devices()
            importlib.import_module("federated_opt._api")
        except Exception:
            messages.seek(0)
            os.write(original, messages.read())
            raise
        finally:
            os.dup2(original, 2)
            os.close(original)
