"""`python -m federated_opt` is the `fedopt` command."""

from federated_opt.cli.entry import console

console()
