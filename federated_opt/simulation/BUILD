load("//:bazel/python_package.bzl", "python_package")

python_package(
    name = "simulation",
    visibility = [
        "//federated_opt:__pkg__",
        "//federated_opt/cli:__pkg__",
        "//federated_opt/sweep:__subpackages__",
        "//federated_opt/testing:__pkg__",
    ],
    deps = [
        "//federated_opt:schedules",
        "//federated_opt/aggregators",
        "//federated_opt/algorithms",
        "//federated_opt/core",
        "//federated_opt/learning",
        "//federated_opt/learning/round",
        "//federated_opt/migrations",
        "//federated_opt/optimizers",
        "//federated_opt/simulation/data",
        "//federated_opt/simulation/engines",
        "//federated_opt/simulation/experiment",
        "//federated_opt/simulation/round",
        "//federated_opt/simulation/scoring",
        "//federated_opt/simulation/storage",
        "//federated_opt/simulation/tasks",
        "//federated_opt/simulation/trained",
    ],
)
