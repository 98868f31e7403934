"""Times whole rounds of stock TFF, both of our engines and pfl, which take turns on the machine."""

import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from absl import app, flags

HERE = Path(__file__).parent
VARIANTS = {
    "SGD clients": ("--optimizer=sgdm", "--sizes=equal"),
    "AdamW clients": ("--optimizer=adamw", "--sizes=equal"),
    "Dirichlet sizes": ("--optimizer=sgdm", "--sizes=dirichlet"),
}
TURNS, SECONDS_A_TURN = 5, 0.6

_PFL_PYTHON = flags.DEFINE_string(
    "pfl_python", None, "A Python that has pfl and absl-py. By default one is installed in .tools/."
)
_MODELS = flags.DEFINE_list("models", ["linear", "mlp", "lenet"], "The workloads to time.")


class Contender(contextlib.AbstractContextManager):
    """A process of `contenders.py`, which rests between its turns."""

    def __init__(self, python: str, *arguments: str) -> None:
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [python, str(HERE / "contenders.py"), *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            start_new_session=True,
        )

    def read(self) -> float:
        """Waits for the end of a round, and returns its seconds."""
        for line in self._process.stdout:
            if line.startswith("seconds "):
                return float(line.split()[1])
        self._log.seek(0)
        raise RuntimeError(self._log.read()[-2000:])

    def turn(self) -> float:
        """Runs rounds for a while, and returns their median time."""
        times: list[float] = []
        while sum(times) < SECONDS_A_TURN:
            print(file=self._process.stdin, flush=True)
            times.append(self.read())
        return statistics.median(times)

    def __exit__(self, *error: object) -> None:
        self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # Stock TFF can leave its worker behind.


def install_pfl() -> str:
    """Returns the Python of an environment of its own for pfl and PyTorch."""
    folder = HERE.parent.parent / ".tools" / "pfl"
    python = str(folder / "bin" / "python")
    if not Path(python).exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    packages = "pfl==0.6.0", "torch==2.13.0", "absl-py"
    subprocess.run([python, "-m", "pip", "install", "-q", *packages], check=True)
    return python


def measure(pythons: dict[str, str], *workload: str) -> dict[str, float]:
    """Returns each contender's median seconds a round, after a first round that traces."""
    with contextlib.ExitStack() as stack:
        contenders = {
            name: stack.enter_context(Contender(python, f"--contender={name}", *workload))
            for name, python in pythons.items()
        }
        for contender in contenders.values():
            contender.read()
        turns = [{name: c.turn() for name, c in contenders.items()} for _ in range(TURNS)]
    return {name: statistics.median(turn[name] for turn in turns) for name in pythons}


def main(argv: Sequence[str]) -> None:
    """Prints a table."""
    if len(argv) > 1:
        raise app.UsageError("Too many command-line arguments.")
    pythons = dict.fromkeys(("stock", "local", "tff"), sys.executable)
    pythons["pfl"] = _PFL_PYTHON.value or install_pfl()
    print(
        "| Variant | Model | Stock TFF | pfl | `tff` | `local` | `tff` over stock | `local` "
        "over stock | `local` over pfl |"
    )
    print("|---" * 9 + "|")
    for variant, options in VARIANTS.items():
        for model in _MODELS.value:
            t = measure(pythons, f"--model={model}", *options)
            cells = [f"{t[name] * 1000:,.0f} ms" for name in ("stock", "pfl", "tff", "local")]
            ratios = t["stock"] / t["tff"], t["stock"] / t["local"], t["pfl"] / t["local"]
            print(
                f"| {' | '.join([variant, model, *cells, *(f'{r:.1f}x' for r in ratios)])} |",
                flush=True,
            )


if __name__ == "__main__":
    app.run(main)
