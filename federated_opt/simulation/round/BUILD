load("//:bazel/python_package.bzl", "python_package")

python_package(
    name = "round",
    visibility = [
        "//federated_opt/cli:__pkg__",
        "//federated_opt/simulation:__pkg__",
        "//federated_opt/simulation/engines:__pkg__",
        "//federated_opt/simulation/storage:__pkg__",
        "//federated_opt/sweep:__subpackages__",
        "//federated_opt/testing:__pkg__",
    ],
    deps = [
        "//federated_opt/aggregators",
        "//federated_opt/algorithms",
        "//federated_opt/core",
        "//federated_opt/learning/round",
        "//federated_opt/simulation/data",
        "//federated_opt/simulation/experiment",
    ],
)
