load("//:bazel/python_package.bzl", "python_package")

python_package(
    name = "storage",
    visibility = [
        "//federated_opt/cli:__pkg__",
        "//federated_opt/simulation:__pkg__",
        "//federated_opt/simulation/trained:__pkg__",
        "//federated_opt/sweep:__subpackages__",
        "//federated_opt/testing:__pkg__",
    ],
    deps = [
        "//federated_opt/core",
        "//federated_opt/learning/round",
        "//federated_opt/migrations",
        "//federated_opt/simulation/data",
        "//federated_opt/simulation/experiment",
        "//federated_opt/simulation/round",
        "//federated_opt/simulation/tasks",
    ],
)
