"""`rulewood warm` compiles every kernel specialization that a server calls."""

import json
import subprocess
import sys
from pathlib import Path

SCRIPT = """
import gc, json, sys
from urllib.request import Request, urlopen
from numba.core.registry import CPUDispatcher
from rulewood_cli.commands import warm
from rulewood_service import Client, Server
from rulewood_store import Store
from tests.service.support import OWNER, YOUNG

def list_specializations():
    return {
        f"{item.py_func.__module__}.{item.py_func.__name__}{signature}"
        for item in gc.get_objects() if type(item) is CPUDispatcher for signature in item.signatures
    }

warm.ALGORITHMS = ["tree"]
warm.run_command()
warmed = list_specializations()
with Server(Store(sys.argv[1]), port=0, http_port=0) as server, Client(server.address) as client:
    client.predict("credit", OWNER)
    client.predict_batch("credit", [OWNER, YOUNG] * 200)
    list(client.predict_stream("credit", [OWNER, YOUNG]))
    inputs = [
        {"name": "age", "datatype": "FP64", "shape": [2], "data": [20, 40]},
        {"name": "home", "datatype": "BYTES", "shape": [2], "data": ["own", "rent"]},
    ]
    url = f"http://{server.http_address}/v2/models/credit/infer"
    urlopen(Request(url, json.dumps({"inputs": inputs}).encode()))
print(json.dumps([sorted(warmed), sorted(list_specializations() - warmed)]))
"""


def test_server_calls_no_kernel_that_warm_omits(store, url):
    command = [sys.executable, "-c", SCRIPT, url]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert result.returncode == 0, result.stderr
    warmed, omitted = json.loads(result.stdout)
    assert any("struct_decoding" in name for name in warmed)
    assert omitted == []
