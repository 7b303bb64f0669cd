"""Modules import only from their own package and from lower layers."""

import ast
import pathlib
import sys

import optax_adaptive as oa

ROOT = pathlib.Path(oa.__file__).parent
LAYERS = {
    "_utils": 0,
    "_preconditioning": 1,
    "_estimation": 1,
    "_transforms": 2,
    "_diagnostics": 3,
    "_solvers": 4,
    "_migration": 5,
    "__init__": 6,
}
RUNTIME_DEPENDENCIES = {"jax", "numpy", "optax", "tqdm"}


def list_imports():
    """Yields each file with the dotted name, as a list, of everything it imports."""
    for path in ROOT.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"Relative import in {path}"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    yield path.relative_to(ROOT), (prefix + alias.name).split(".")


def test_imports_point_to_lower_layers():
    edges = {
        (path.with_suffix("").parts[0], [*name, "__init__"][1])
        for path, name in list_imports()
        if name[0] == oa.__name__
    }
    assert ("_transforms", "_utils") in edges
    assert [(a, b) for a, b in edges if a != b and LAYERS[a] <= LAYERS[b]] == []


def test_only_declared_dependencies_are_imported():
    packages = {name[0] for _, name in list_imports()}
    assert packages - sys.stdlib_module_names <= RUNTIME_DEPENDENCIES | {oa.__name__}
