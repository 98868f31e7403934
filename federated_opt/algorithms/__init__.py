"""Federated algorithms, and what their methods are given. Importing this package registers them."""

from federated_opt.algorithms.alone import Alone
from federated_opt.algorithms.base import Algorithm, ModelWeight, Step
from federated_opt.algorithms.delta_sgd import DeltaSGD
from federated_opt.algorithms.ditto import Ditto
from federated_opt.algorithms.fedavg import FedAvg
from federated_opt.algorithms.fedbn import FedBN
from federated_opt.algorithms.feddyn import FedDyn
from federated_opt.algorithms.fedexp import FedExP
from federated_opt.algorithms.fednova import FedNova
from federated_opt.algorithms.fedper import FedPer
from federated_opt.algorithms.fedsam import FedSAM
from federated_opt.algorithms.mime import Mime
from federated_opt.algorithms.mime_lite import MimeLite
from federated_opt.algorithms.pooled import Pooled
from federated_opt.algorithms.qfedavg import QFedAvg
from federated_opt.algorithms.scaffold import Scaffold
from federated_opt.algorithms.setup import Setup
from federated_opt.core.round_part import Client, Server

__all__ = [
    "Algorithm",
    "Alone",
    "Client",
    "DeltaSGD",
    "Ditto",
    "FedAvg",
    "FedBN",
    "FedDyn",
    "FedExP",
    "FedNova",
    "FedPer",
    "FedSAM",
    "Mime",
    "MimeLite",
    "ModelWeight",
    "Pooled",
    "QFedAvg",
    "Scaffold",
    "Server",
    "Setup",
    "Step",
]
