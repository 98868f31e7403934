load("//:bazel/python_package.bzl", "python_package")

python_package(
    name = "core",
    visibility = ["//federated_opt:__subpackages__"],
)
