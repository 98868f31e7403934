"""Federated algorithms, and what their methods are given. Importing this package registers them."""

from federated_opt.algorithms.base import Algorithm, Step
from federated_opt.algorithms.delta_sgd import DeltaSGD
from federated_opt.algorithms.fedavg import FedAvg
from federated_opt.algorithms.feddyn import FedDyn
from federated_opt.algorithms.fedexp import FedExP
from federated_opt.algorithms.fednova import FedNova
from federated_opt.algorithms.fedsam import FedSAM
from federated_opt.algorithms.qfedavg import QFedAvg
from federated_opt.algorithms.scaffold import Scaffold
from federated_opt.algorithms.setup import Setup
from federated_opt.core.round_part import Client, Server

__all__ = [
    "Algorithm",
    "Client",
    "DeltaSGD",
    "FedAvg",
    "FedDyn",
    "FedExP",
    "FedNova",
    "FedSAM",
    "QFedAvg",
    "Scaffold",
    "Server",
    "Setup",
    "Step",
]
