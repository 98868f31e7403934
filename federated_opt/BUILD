# What every module needs. It loads the public names only when they are used.
py_library(
    name = "package",
    srcs = [
        "__init__.py",
        "_lazy.py",
    ],
    data = ["py.typed"],
    imports = [".."],
    visibility = [":__subpackages__"],
)

py_library(
    name = "schedules",
    srcs = ["schedules.py"],
    visibility = [
        "//federated_opt/experiment:__pkg__",
        "//federated_opt/toolkit:__pkg__",
    ],
    deps = ["//federated_opt/core"],
)

py_library(
    name = "federated_opt",
    srcs = [
        "__main__.py",
        "_api.py",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":schedules",
        "//federated_opt/aggregators",
        "//federated_opt/algorithms",
        "//federated_opt/cli",
        "//federated_opt/core",
        "//federated_opt/learning",
        "//federated_opt/optimizers",
        "//federated_opt/simulation",
        "//federated_opt/sweep",
        "//federated_opt/testing",
        "//federated_opt/toolkit",
    ],
)

py_binary(
    name = "fedopt",
    srcs = ["__main__.py"],
    legacy_create_init = False,
    main = "__main__.py",
    visibility = ["//visibility:public"],
    deps = [":federated_opt"],
)
