"""Rules of the library's source that import-linter cannot see."""

import ast
from pathlib import Path

import pytest
from torch.distributed.tensor import parallel

import fp8dist
from fp8dist._torch import overrides

ROOT = Path(fp8dist.__file__).parent
TREES = {str(path.relative_to(ROOT)): ast.parse(path.read_text()) for path in ROOT.rglob("*.py")}
NAMED_TUPLES = {"_replace", "_make", "_fields"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_private_names_of_pytorch_are_all_listed_in_one_folder():
    own = {
        node.name for each in TREES.values() for node in ast.walk(each) if isinstance(node, ast.FunctionDef)
    }
    for path, tree in TREES.items():
        nodes = [] if path.startswith("_torch") else list(ast.walk(tree))
        imported = [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
        imported += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        assert not [name for name in imported if any(map(is_private, name.split(".")))], path
        used = {
            node.attr
            for node in nodes
            if isinstance(node, ast.Attribute) and is_private(node.attr) and ast.unparse(node.value) != "self"
        }
        assert used <= own | NAMED_TUPLES, path


def test_every_private_method_that_is_overridden_is_checked():
    checked = {name for name, *_ in overrides.CALLERS}
    classes = [
        each for each in (*vars(fp8dist).values(), *vars(fp8dist.ops).values()) if isinstance(each, type)
    ]
    for cls in classes:
        bases = [base for base in cls.__mro__ if base.__module__.startswith("torch")]
        methods = [name for name, value in vars(cls).items() if is_private(name) and callable(value)]
        assert {name for name in methods if any(hasattr(base, name) for base in bases)} <= checked, cls


def test_a_private_method_that_is_gone_is_an_error(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(parallel.RowwiseParallel, "_prepare_output_fn")
        with pytest.raises(ImportError, match="_prepare_output_fn"):
            overrides.check_overrides()
    monkeypatch.setattr(parallel.ColwiseParallel, "_apply", lambda self, *args: self._renamed(*args))
    with pytest.raises(ImportError, match=r"ColwiseParallel\._apply to call _prepare_input_fn"):
        overrides.check_overrides()


def test_only_kernels_are_imported_inside_functions():
    """They need Triton, which CPU builds of PyTorch lack."""
    for path, tree in TREES.items():
        functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
        inner = [
            n for each in functions for n in ast.walk(each) if isinstance(n, ast.Import | ast.ImportFrom)
        ]
        assert all("kernel" in ast.unparse(node) for node in inner), path
