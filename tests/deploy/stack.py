"""Load the deployment files with their native tools, and adapt container commands to run on loopback."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def run_tool(name, *arguments, **options):
    """Run a program, assert that it succeeds and return its stdout. Skip the test if it is not installed."""
    program = shutil.which(name, path=PATH) or pytest.skip(f"{name} is not installed")
    process = subprocess.run([program, *arguments], capture_output=True, text=True, timeout=300, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def load_compose_config():
    return json.loads(run_tool("docker-compose", "config", "--format", "json", cwd=ROOT))


def load_manifests():
    return list(yaml.safe_load_all(run_tool("kustomize", "build", DEPLOY / "kubernetes")))


def load_replicas():
    """Return the spec of the StatefulSet."""
    return next(manifest["spec"] for manifest in load_manifests() if manifest["kind"] == "StatefulSet")


def load_alerts():
    groups = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"]
    return {rule["alert"]: rule for group in groups for rule in group["rules"]}


def load_dashboard():
    return json.loads((DEPLOY / "grafana/dashboards/rulewood.json").read_text())


def localize_container_paths(text, secrets_directory):
    """Replace container paths in `text` with local paths, and the wildcard address with loopback."""
    replacements = {
        "/run/secrets": secrets_directory,
        "/run/tls": secrets_directory,
        "/job/": f"{DEPLOY}/job/",
        "0.0.0.0": "127.0.0.1",
    }
    for container_value, local_value in replacements.items():
        text = text.replace(container_value, str(local_value))
    return text
