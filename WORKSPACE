workspace(name = "federated_opt")

load("//:bazel/local_repositories.bzl", "local_repositories")

local_repositories()

register_toolchains("@python_environment//:toolchain")
