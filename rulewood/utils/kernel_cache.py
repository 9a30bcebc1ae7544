"""The cache key of compiled kernels.

Dependencies are read from a module's globals and not from its import statements, so relative imports,
aliases and re-exports are all followed.
"""

import hashlib
import re
import sys
from enum import EnumType
from functools import cache
from pathlib import Path
from types import ModuleType

import numpy as np

_COMPILER_PACKAGES = ("numba", "llvmlite")
_ASSIGNMENT_TARGETS = re.compile(r"^(\w[\w, ]*)(?::[^=\n]+)? = ", re.MULTILINE)


@cache
def compute_source_digest(module_name: str) -> str:
    """Hash everything that Numba can compile into the kernels of a module.

    That is the module's source, the constants that it imports, and recursively the same for each module of
    its root package that it imports whole, or that supplies one of its globals and defines compiled code.

    Args:
        module_name: A module in `sys.modules` whose import statements have run.

    Returns:
        A SHA-256 digest in hexadecimal.
    """
    module = sys.modules[module_name]
    source = Path(str(module.__file__)).read_text("utf-8")
    digest = hashlib.sha256(source.encode())
    # The source already covers the module's own constants, whose values may differ between processes.
    assigned_names = set(re.findall(r"\w+", " ".join(_ASSIGNMENT_TARGETS.findall(source))))
    package_prefix = module_name.partition(".")[0] + "."
    dependencies = set[str]()
    for name, value in vars(module).items():
        owner = _get_defining_module(value)
        if _is_constant(value) and name not in assigned_names:
            digest.update(f"{name}={_format_constant(value)}".encode())
        elif owner.startswith(package_prefix) and (
            isinstance(value, ModuleType) or _has_compiled_code(sys.modules[owner])
        ):
            dependencies.add(owner)
    for dependency in sorted(dependencies - {module_name}):
        digest.update(compute_source_digest(dependency).encode())
    return digest.hexdigest()


def _is_constant(value: object) -> bool:
    """Return whether Numba freezes `value` into a kernel that reads it as a global."""
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, int | float | np.generic | np.dtype | np.ndarray | EnumType)


def _format_constant(value: object) -> str:
    """Return a repr of `value` that includes every array element or enum member."""
    if isinstance(value, EnumType):
        return repr(dict(value.__members__))
    return repr(value.tolist() if isinstance(value, np.ndarray) else value)


def _get_defining_module(value: object) -> str:
    """Return the name of the module that is or defines `value`, or "" if it has none."""
    return value.__name__ if isinstance(value, ModuleType) else str(getattr(value, "__module__", ""))


def _has_compiled_code(module: ModuleType) -> bool:
    """Return whether `module` holds a kernel or an intrinsic, or imports the compiler to generate code."""
    return any(
        _get_defining_module(value if isinstance(value, ModuleType) else type(value)).startswith(
            _COMPILER_PACKAGES
        )
        for value in vars(module).values()
    )
