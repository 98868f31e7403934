load("//:bazel/python_package.bzl", "python_package")

python_package(
    name = "execution",
    visibility = [
        "//federated_opt/cli:__pkg__",
        "//federated_opt/sweep:__pkg__",
    ],
    deps = [
        "//federated_opt/core",
        "//federated_opt/simulation",
        "//federated_opt/simulation/engines",
        "//federated_opt/simulation/experiment",
        "//federated_opt/simulation/round",
        "//federated_opt/sweep/planning",
        "//federated_opt/sweep/results",
        "//federated_opt/sweep/storage",
    ],
)
