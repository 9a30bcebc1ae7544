"""Lazy package exports, so that a caller imports only the libraries that it uses."""

from collections.abc import Callable, Mapping
from importlib import import_module


def create_lazy_getattr(package: str, export_modules: Mapping[str, str]) -> Callable[[str], object]:
    """Create a package-level `__getattr__` that imports each exported name on first access.

    Args:
        package: The package's name.
        export_modules: Maps each exported name to its module, relative to `package`.

    Returns:
        A function to assign to the package's `__getattr__`.
    """

    def import_attribute(name: str) -> object:
        if name not in export_modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{export_modules[name]}"), name)

    return import_attribute
