"""The contract that every built-in rule and algorithm meets, for checking your own."""

from federated_opt.testing.algorithm_checks import check_algorithm
from federated_opt.testing.rule_checks import check_rule

__all__ = ["check_algorithm", "check_rule"]
