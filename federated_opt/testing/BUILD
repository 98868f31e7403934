load("//:bazel/python_package.bzl", "python_package")

python_package(
    name = "testing",
    visibility = ["//federated_opt:__pkg__"],
    deps = [
        "//federated_opt/aggregators",
        "//federated_opt/algorithms",
        "//federated_opt/core",
        "//federated_opt/simulation",
        "//federated_opt/simulation/engines",
        "//federated_opt/simulation/experiment",
    ],
)
