load("//:bazel/python_package.bzl", "python_package")

python_package(
    name = "testing",
    visibility = ["//federated_opt:__pkg__"],
    deps = [
        "//federated_opt/aggregators",
        "//federated_opt/algorithms",
        "//federated_opt/core",
        "//federated_opt/engines",
        "//federated_opt/experiment",
        "//federated_opt/simulation",
        "//federated_opt/tasks",
    ],
)
