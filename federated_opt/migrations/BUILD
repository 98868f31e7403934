load("//:bazel/python_package.bzl", "python_package")

python_package(
    name = "migrations",
    visibility = [
        "//federated_opt/simulation:__subpackages__",
        "//federated_opt/sweep:__subpackages__",
    ],
)
