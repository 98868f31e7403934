load("//:bazel/python_package.bzl", "python_package")

python_package(
    name = "results",
    visibility = [
        "//federated_opt/cli:__pkg__",
        "//federated_opt/sweep:__pkg__",
        "//federated_opt/sweep/execution:__pkg__",
        "//federated_opt/sweep/reporting:__pkg__",
        "//federated_opt/sweep/storage:__pkg__",
    ],
    deps = [
        "//federated_opt/aggregators",
        "//federated_opt/algorithms",
        "//federated_opt/core",
        "//federated_opt/simulation/experiment",
        "//federated_opt/sweep/planning",
    ],
)
