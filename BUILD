py_library(
    name = "federated_opt_lib",
    srcs = glob(["federated_opt/**/*.py"]),
    data = glob(["federated_opt/**/*.jinja"]),
    imports = ["."],
    visibility = ["//visibility:public"],
)

filegroup(
    name = "test_files",
    srcs = glob(
        [
            "docs/**",
            "simulations/**",
            "tests/**",
        ],
        exclude = ["**/__pycache__/**"],
    ) + [
        "README.md",
        "pyproject.toml",
    ],
)

# A target per test file: tests/optimizers/reference_test.py is //:optimizers_reference_test.
[
    py_test(
        name = path[len("tests/"):-len(".py")].replace("/", "_"),
        size = "large",
        srcs = ["bazel/run_pytest.py"],
        args = [path],
        data = [":test_files"],
        legacy_create_init = False,
        main = "bazel/run_pytest.py",
        deps = [":federated_opt_lib"],
    )
    for path in glob(["tests/**/*_test.py"])
]
