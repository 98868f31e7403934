load("//:bazel/python_package.bzl", "python_package")

python_package(
    name = "learning",
    visibility = [
        "//federated_opt:__pkg__",
        "//federated_opt/simulation:__subpackages__",
        "//federated_opt/sweep:__subpackages__",
    ],
    deps = [
        "//federated_opt/aggregators",
        "//federated_opt/algorithms",
        "//federated_opt/core",
        "//federated_opt/learning/round",
        "//federated_opt/optimizers",
    ],
)
