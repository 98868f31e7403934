load("//:bazel/python_package.bzl", "python_package")

python_package(
    name = "storage",
    visibility = [
        "//federated_opt/cli:__pkg__",
        "//federated_opt/sweep:__pkg__",
        "//federated_opt/sweep/execution:__pkg__",
        "//federated_opt/sweep/reporting:__pkg__",
    ],
    deps = [
        "//federated_opt/core",
        "//federated_opt/migrations",
        "//federated_opt/simulation/data",
        "//federated_opt/simulation/experiment",
        "//federated_opt/simulation/storage",
        "//federated_opt/sweep/planning",
        "//federated_opt/sweep/results",
    ],
)
