"""Federated algorithms, and what their methods are given. Importing this package registers them."""

from federated_opt.algorithms.base import Algorithm, Step
from federated_opt.algorithms.fedavg import FedAvg
from federated_opt.algorithms.fedexp import FedExP
from federated_opt.algorithms.scaffold import Scaffold
from federated_opt.core.round_part import Client, Server

__all__ = ["Algorithm", "Client", "FedAvg", "FedExP", "Scaffold", "Server", "Step"]
