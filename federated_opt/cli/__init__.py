"""The `fedopt` command."""

from federated_opt.cli.entry import main

__all__ = ["main"]
