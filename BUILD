alias(
    name = "federated_opt_lib",
    actual = "//federated_opt",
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
        deps = ["//federated_opt"],
    )
    for path in glob(["tests/**/*_test.py"])
]
