"""The public names of `federated_opt`."""

from federated_opt import schedules
from federated_opt.aggregators import Aggregator
from federated_opt.algorithms import Algorithm
from federated_opt.core.errors import InputError
from federated_opt.core.hparams import hparam
from federated_opt.core.protocol import Optimizer
from federated_opt.core.randomness import random_seed
from federated_opt.core.registry import from_config, register
from federated_opt.core.round_part import each, squared_norm
from federated_opt.core.rule import Rule
from federated_opt.core.rule_optimizer import RuleOptimizer
from federated_opt.core.validation import Range
from federated_opt.core.wrapper import Wrapper
from federated_opt.optimizers.accumulate import accumulate
from federated_opt.optimizers.adabelief import build_adabelief
from federated_opt.optimizers.adadelta import build_adadelta
from federated_opt.optimizers.adafactor import build_adafactor
from federated_opt.optimizers.adagrad import build_adagrad
from federated_opt.optimizers.adam import build_adam, build_adamw
from federated_opt.optimizers.adamax import build_adamax
from federated_opt.optimizers.adamp import build_adamp, build_sgdp
from federated_opt.optimizers.adan import build_adan
from federated_opt.optimizers.ademamix import build_ademamix
from federated_opt.optimizers.adopt import build_adopt
from federated_opt.optimizers.catalog import list_optimizers
from federated_opt.optimizers.cautious import cautious
from federated_opt.optimizers.dog import build_dog
from federated_opt.optimizers.fedopt import build_fed_adagrad, build_fed_adam, build_fed_yogi
from federated_opt.optimizers.keras_adapter import as_keras
from federated_opt.optimizers.lamb import build_lamb
from federated_opt.optimizers.lars import build_lars
from federated_opt.optimizers.lion import build_lion
from federated_opt.optimizers.madgrad import build_madgrad
from federated_opt.optimizers.muon import build_muon
from federated_opt.optimizers.nadam import build_nadam
from federated_opt.optimizers.novograd import build_novograd
from federated_opt.optimizers.one_cycle import build_one_cycle_adamw
from federated_opt.optimizers.partition import partition
from federated_opt.optimizers.prodigy import build_prodigy
from federated_opt.optimizers.radam import build_radam
from federated_opt.optimizers.rmsprop import build_rmsprop
from federated_opt.optimizers.scale_rate import scale_rate
from federated_opt.optimizers.schedule_free import build_schedule_free_adamw
from federated_opt.optimizers.sgdm import build_sgdm
from federated_opt.optimizers.signum import build_signum
from federated_opt.optimizers.sm3 import build_sm3
from federated_opt.optimizers.soap import build_soap
from federated_opt.optimizers.wrappers import average_weights, freeze, lookahead, proximal
from federated_opt.optimizers.yogi import build_yogi

__all__ = [
    "Aggregator",
    "Algorithm",
    "InputError",
    "Optimizer",
    "Range",
    "Rule",
    "RuleOptimizer",
    "Wrapper",
    "accumulate",
    "as_keras",
    "average_weights",
    "build_adabelief",
    "build_adadelta",
    "build_adafactor",
    "build_adagrad",
    "build_adam",
    "build_adamax",
    "build_adamp",
    "build_adamw",
    "build_adan",
    "build_ademamix",
    "build_adopt",
    "build_dog",
    "build_fed_adagrad",
    "build_fed_adam",
    "build_fed_yogi",
    "build_lamb",
    "build_lars",
    "build_lion",
    "build_madgrad",
    "build_muon",
    "build_nadam",
    "build_novograd",
    "build_one_cycle_adamw",
    "build_prodigy",
    "build_radam",
    "build_rmsprop",
    "build_schedule_free_adamw",
    "build_sgdm",
    "build_sgdp",
    "build_signum",
    "build_sm3",
    "build_soap",
    "build_yogi",
    "cautious",
    "each",
    "freeze",
    "from_config",
    "hparam",
    "list_optimizers",
    "lookahead",
    "partition",
    "proximal",
    "random_seed",
    "register",
    "scale_rate",
    "schedules",
    "squared_norm",
]
