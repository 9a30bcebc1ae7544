"""Regenerates the service's message modules: `python proto/generate.py`.

Requires grpcio-tools 1.68.1 and mypy-protobuf 3.7.0. Generated code needs a protobuf runtime at least as
new as its generator, so the output of a newer grpcio-tools would be incompatible with protobuf 5.
"""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

GENERATOR_VERSION = "1.68.1"
PROTO_DIRECTORY = Path(__file__).resolve().parent
SERVICE_DIRECTORY = PROTO_DIRECTORY.parent / "service" / "rulewood_service"
TARGET_PACKAGES = {"v1": "v1", "inference": "transports.inference"}

if (installed_version := version("grpcio-tools")) != GENERATOR_VERSION:
    sys.exit(
        f"Code generation requires grpcio-tools=={GENERATOR_VERSION}, but {installed_version} is installed."
    )

with TemporaryDirectory() as output_directory:
    plugin = Path(sys.executable).with_name("protoc-gen-mypy")
    options = [
        f"-I{PROTO_DIRECTORY}",
        f"--python_out={output_directory}",
        f"--mypy_out={output_directory}",
        f"--plugin={plugin}",
    ]
    sources = sorted(PROTO_DIRECTORY.rglob("*.proto"))
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options, *sources], check=True)
    for generated_path in Path(output_directory).rglob("*_pb2.py*"):
        package, module = TARGET_PACKAGES[generated_path.parent.name], generated_path.stem
        protoc_module_name = ".".join([*generated_path.parent.relative_to(output_directory).parts, module])
        code = generated_path.read_text().replace(protoc_module_name, f"rulewood_service.{package}.{module}")
        SERVICE_DIRECTORY.joinpath(*package.split("."), generated_path.name).write_text(code)
