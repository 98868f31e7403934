load("//:bazel/python_package.bzl", "python_package")

python_package(
    name = "cli",
    visibility = ["//federated_opt:__pkg__"],
    deps = [
        "//federated_opt/core",
        "//federated_opt/optimizers",
        "//federated_opt/simulation",
        "//federated_opt/simulation/experiment",
        "//federated_opt/simulation/storage",
        "//federated_opt/simulation/trained",
        "//federated_opt/sweep",
        "//federated_opt/sweep/planning",
        "//federated_opt/sweep/reporting",
    ],
)
