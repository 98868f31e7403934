load("//:bazel/python_package.bzl", "python_package")

python_package(
    name = "cli",
    visibility = ["//federated_opt:__pkg__"],
    deps = [
        "//federated_opt/core",
        "//federated_opt/experiment",
        "//federated_opt/migrations",
        "//federated_opt/optimizers",
        "//federated_opt/simulation",
        "//federated_opt/sweep",
    ],
)
