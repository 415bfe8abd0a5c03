"""Imports the whole library, kernels included, for tools that replace a function wherever it is used."""

import importlib
import pkgutil
from types import ModuleType

import fp8dist


def library_modules() -> list[ModuleType]:
    found = pkgutil.walk_packages(fp8dist.__path__, "fp8dist.")
    return [importlib.import_module(module.name) for module in found]
