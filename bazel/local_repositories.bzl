"""Lets Bazel work without downloads: Python is the .venv that `make setup` creates."""

_TOOLCHAIN = """
load("@bazel_tools//tools/python:toolchain.bzl", "py_runtime_pair")

py_runtime(name = "runtime", interpreter_path = "{python}", python_version = "PY3")

py_runtime_pair(name = "runtimes", py3_runtime = ":runtime")

toolchain(
    name = "toolchain",
    toolchain = ":runtimes",
    toolchain_type = "@bazel_tools//tools/python:toolchain_type",
)
"""

def _python_environment_impl(context):
    python = context.workspace_root.get_child(".venv/bin/python")
    if not python.exists:
        fail("There is no .venv; run `make setup` first.")
    context.file("BUILD", _TOOLCHAIN.format(python = python))

_python_environment = repository_rule(_python_environment_impl, local = True)

def _stand_in_impl(context):
    context.file(context.attr.package + "BUILD", "")
    context.file(context.attr.package + context.attr.file, "\n".join(context.attr.lines))

_stand_in = repository_rule(
    _stand_in_impl,
    attrs = {"package": attr.string(), "file": attr.string(), "lines": attr.string_list()},
)

def _native(*rules):
    return ["{0} = native.{0}".format(name) for name in rules]

def local_repositories():
    """Declares the toolchain, and stand-ins for the rule sets that Bazel's own tools load."""
    _python_environment(name = "python_environment")
    cc_rules = _native("cc_library", "cc_toolchain", "cc_toolchain_suite")
    _stand_in(name = "rules_cc", package = "cc/", file = "defs.bzl", lines = cc_rules)
    python_rules = _native("py_binary", "py_test")
    _stand_in(name = "rules_python", package = "python/", file = "defs.bzl", lines = python_rules)
    no_op = ["def bzl_library(**_):", "    pass"]
    _stand_in(name = "bazel_skylib", file = "bzl_library.bzl", lines = no_op)
