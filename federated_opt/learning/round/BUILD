load("//:bazel/python_package.bzl", "python_package")

python_package(
    name = "round",
    visibility = [
        "//federated_opt/learning:__pkg__",
        "//federated_opt/simulation:__subpackages__",
    ],
    deps = [
        "//federated_opt/aggregators",
        "//federated_opt/algorithms",
        "//federated_opt/core",
    ],
)
