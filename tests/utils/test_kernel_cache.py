import os
import subprocess
import sys

import pytest

_PRINT_KERNEL_NAMES = """
import importlib, pkgutil, sys, rulewood
names = [module.name for module in pkgutil.walk_packages(rulewood.__path__, "rulewood.")]
for name in sorted(names, reverse=sys.argv[1] == "reversed"):
    if "utils.jit" in open(importlib.util.find_spec(name).origin, encoding="utf-8").read():
        for value in vars(importlib.import_module(name)).values():
            if hasattr(value, "py_func"):
                print(value.py_func.__qualname__)
"""
_CALLEE = "from rulewood.utils.jit import kernel\n\n@kernel\ndef get_value():\n    return {}\n"
_CALLER = """
from rulewood.utils.jit import kernel
from . import settings
from .constants import OFFSET
from .exports import get_value as aliased

@kernel
def compute_total():
    return aliased() + OFFSET + settings.SCALE
"""


def run_python(code, *arguments, **options):
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.check_output(command, text=True, env=environment, **options).split()


def test_cache_keys_do_not_depend_on_the_process_or_the_import_order():
    expected = set(run_python(_PRINT_KERNEL_NAMES, "sorted"))
    assert len(expected) > 50
    assert set(run_python(_PRINT_KERNEL_NAMES, "reversed")) == expected


@pytest.mark.parametrize(
    ("file_name", "edited_source", "expected"),
    [
        ("callee.py", _CALLEE.format(2), "112"),
        ("constants.py", "OFFSET = 20", "121"),
        ("settings.py", "SCALE = 200", "211"),
    ],
    ids=["re-exported callee", "imported constant", "module attribute"],
)
def test_kernel_is_recompiled_after_its_dependency_is_edited(tmp_path, file_name, edited_source, expected):
    package = tmp_path / "example"
    package.mkdir()
    sources = {
        "__init__.py": "",
        "callee.py": _CALLEE.format(1),
        "exports.py": "from .callee import get_value",
        "constants.py": "OFFSET = 10",
        "settings.py": "SCALE = 100",
        "caller.py": _CALLER,
    }
    for name, source in sources.items():
        (package / name).write_text(source)
    code = "from example.caller import compute_total; print(compute_total())"
    assert run_python(code, cwd=tmp_path) == ["111"]
    assert list(package.glob("__pycache__/caller.*.nbi"))

    (package / file_name).write_text(edited_source)
    assert run_python(code, cwd=tmp_path) == [expected]
