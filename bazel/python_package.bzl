"""The library of one Python package."""

def python_package(name, visibility, deps = []):
    """Declares the modules of this folder and of those inside it.

    Args:
        name: The folder's name.
        visibility: The packages that may import it. These lists decide the import order.
        deps: The packages that it imports. tests/layout_test.py compares them with the code.
    """
    native.py_library(
        name = name,
        srcs = native.glob(["**/*.py"]),
        data = native.glob(["**/*.jinja"], allow_empty = True) + ["BUILD"],
        visibility = visibility,
        deps = deps + ["//federated_opt:package"],
    )
