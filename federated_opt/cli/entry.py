"""Parses the command line, and turns every expected failure into one line and an exit status."""

import argparse
import contextlib
import logging
import os
import sys
from collections.abc import Sequence

import federated_opt
from federated_opt.cli import commands
from federated_opt.core.errors import InputError
from federated_opt.experiment import user_code

_EPILOG = "Exit status: 0 done, 1 failed or diverged, 2 bad input, 130 interrupted."


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "fedopt", description="Train and compare federated optimizers.", epilog=_EPILOG
    )
    parser.add_argument("--version", action="version", version=federated_opt.__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        command = subparsers.add_parser(name, help=summary, description=summary, epilog=_EPILOG)
        command.set_defaults(command=getattr(commands, name))
        return command

    def add_set(command: argparse.ArgumentParser, summary: str) -> None:
        command.add_argument(
            "--set", action="append", default=[], metavar="KEY=VALUE", help=summary
        )

    run = add("run", "Train one model by federated averaging.")
    run.add_argument(
        "experiment", nargs="?", metavar="EXPERIMENT.toml", help="default: the bundled digits"
    )
    sweep = add("sweep", "Search for the best optimizers and settings.")
    sweep.add_argument(
        "experiment", metavar="EXPERIMENT.toml", help="an experiment with a [sweep] table"
    )
    for command, on_ray in ((run, "train the clients"), (sweep, "run the trials")):
        add_set(command, "override a key, such as server.learning_rate=0.1")
        command.add_argument("--engine", choices=("local", "tff"), help="default: local")
        command.add_argument(
            "--out",
            metavar="DIR",
            help="the folder to write or resume; default: in runs/ or sweeps/",
        )
        command.add_argument("--ray", metavar="ADDRESS", help=f"{on_ray} on this Ray cluster")
    report = add("report", "Write an HTML report on a sweep, or on several runs.")
    report.add_argument(
        "folders", nargs="+", metavar="DIR", help="one sweep folder, or run folders"
    )
    report.add_argument(
        "--out", metavar="FILE.html", help="default: report.html in the first folder"
    )
    predict = add("predict", "Predict new rows with the model of a finished run.")
    predict.add_argument("run", metavar="RUN", help="a run folder")
    predict.add_argument("input", metavar="INPUT", help="a table, images, or arrays as NPY or NPZ")
    predict.add_argument(
        "--out", dest="predictions", metavar="FILE.csv", help="default: print them"
    )
    add_set(predict, "say how the input is written, as with data.decimal, or set model.name")
    predict.add_argument("--client", metavar="NAME", help="whose model, if each has its own")
    add("optimizers", "List every rule with its hyperparameters.")
    add("algorithms", "List the algorithms and aggregators with their keywords.")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `fedopt`, and returns its exit status."""
    arguments = _parser().parse_args(argv)
    _show_notes()
    try:
        with user_code.exit_is_failure():
            return arguments.command(arguments)
    except InputError as error:
        return _fail(str(error), 2)
    except user_code.UserCodeExitError as error:
        return _fail(str(error), 1)
    except KeyboardInterrupt:
        out = getattr(arguments, "out", None)
        return _fail(
            "Interrupted." + (f" To resume, repeat the command with --out {out}." if out else ""),
            130,
        )
    except BrokenPipeError:  # As in `fedopt optimizers | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        return _fail(f"{error}. Mend that and repeat the command; saved progress is kept.", 1)
    except Exception as error:
        if os.environ.get("FEDOPT_TRACEBACK"):
            raise
        return _fail(f"{type(error).__name__}: {error!s:.600} (FEDOPT_TRACEBACK=1 shows where.)", 1)


def console() -> None:
    """Runs `fedopt` as a program, and exits without tearing the interpreter down.

    Everything is closed by then, and a destructor of TFF's would print a traceback.
    """
    status = main()
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)


def _show_notes() -> None:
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


def _fail(message: str, status: int) -> int:
    print("fedopt:", " ".join(message.splitlines()), file=sys.stderr)
    return status
