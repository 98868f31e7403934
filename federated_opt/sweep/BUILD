load("//:bazel/python_package.bzl", "python_package")

python_package(
    name = "sweep",
    visibility = [
        "//federated_opt:__pkg__",
        "//federated_opt/cli:__pkg__",
    ],
    deps = [
        "//federated_opt/aggregators",
        "//federated_opt/algorithms",
        "//federated_opt/core",
        "//federated_opt/migrations",
        "//federated_opt/simulation",
        "//federated_opt/simulation/data",
        "//federated_opt/simulation/experiment",
        "//federated_opt/simulation/scoring",
        "//federated_opt/simulation/storage",
        "//federated_opt/sweep/execution",
        "//federated_opt/sweep/planning",
        "//federated_opt/sweep/reporting",
        "//federated_opt/sweep/storage",
    ],
)
