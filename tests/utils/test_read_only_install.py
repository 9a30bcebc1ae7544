"""Tests of a read-only copy of the package, run in a subprocess that has no writable home."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rulewood

# Root without capabilities is subject to permission bits, and can still read its own interpreter.
UNPRIVILEGED_PREFIX = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []
KERNEL_SCRIPT = """
import numpy as np
from rulewood.data.encoding.factorize import _find_first_rows as kernel
print(kernel(np.array([1, 1, 0])).tolist(), len(kernel.stats.cache_hits), kernel.stats.cache_path)
"""

pytestmark = pytest.mark.skipif(
    bool(UNPRIVILEGED_PREFIX) and not shutil.which("setpriv"), reason="Root needs setpriv to drop privileges."
)


@pytest.fixture(scope="module")
def install_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("install")
    shutil.copytree(
        Path(rulewood.__file__).parent, directory / "rulewood", ignore=shutil.ignore_patterns("__pycache__")
    )
    directories = [directory, *filter(Path.is_dir, directory.rglob("*"))]
    for path in directories:
        path.chmod(0o555)
    yield directory
    for path in directories:
        path.chmod(0o755)


@pytest.fixture
def run_python(install_directory, tmp_path):
    def run(*arguments, **variables):
        environment = {"PATH": os.environ["PATH"], "HOME": str(install_directory), "TMPDIR": str(tmp_path)}
        result = subprocess.run(
            [*UNPRIVILEGED_PREFIX, sys.executable, *arguments],
            cwd=install_directory,
            env=environment | variables,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


def test_kernels_are_cached_in_private_directory(run_python, tmp_path):
    cache_directory = tmp_path.resolve() / f"rulewood-kernels-{os.geteuid()}"
    assert run_python("-c", KERNEL_SCRIPT).startswith(f"[2, 0] 0 {cache_directory}/")
    assert run_python("-c", KERNEL_SCRIPT).startswith(f"[2, 0] 1 {cache_directory}/")
    assert cache_directory.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("defect", ["world_writable", "symbolic_link", "writable_parent"])
def test_untrusted_cache_directory_is_not_used(run_python, tmp_path, defect):
    cache_directory = tmp_path / f"rulewood-kernels-{os.geteuid()}"
    if defect == "symbolic_link":
        (tmp_path / "target").mkdir(0o700)
        cache_directory.symlink_to(tmp_path / "target")
    else:
        cache_directory.mkdir(0o700)
        (cache_directory if defect == "world_writable" else tmp_path).chmod(0o777)
    assert run_python("-c", KERNEL_SCRIPT) == "[2, 0] 0 None\n"
    assert not list(cache_directory.iterdir())


def test_command_imports_rules_into_store(run_python, tmp_path):
    (tmp_path / "loans.rules").write_text("IF income < 20 THEN risk = bad\nELSE risk = good\n")
    store = f"sqlite:///{tmp_path / 'store.db'}"
    run_python(
        "-m", "rulewood_cli", "import", str(tmp_path / "loans.rules"), "--name", "loans", RULEWOOD_STORE=store
    )
    assert "income < 20" in run_python("-m", "rulewood_cli", "rules", "loans", RULEWOOD_STORE=store)
