load("//:bazel/python_package.bzl", "python_package")

python_package(
    name = "toolkit",
    visibility = [
        "//federated_opt:__pkg__",
        "//federated_opt/optimizers:__pkg__",
    ],
    deps = [
        "//federated_opt:schedules",
        "//federated_opt/core",
    ],
)
