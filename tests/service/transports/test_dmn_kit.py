"""The DMN Technology Compatibility Kit, through `import` and the JSON route, before and after an export."""

import json
from contextlib import closing
from http.client import HTTPConnection

from lxml import etree

from rulewood_service import Server
from rulewood_store import Store
from rulewood_store.operations import export_version, import_version
from tests.support.dmn_kit import apply_tolerance, read_cases
from tests.support.public_data import require_public_data


def predict_outputs(connection, name, record):
    connection.request("POST", f"/v1/models/{name}/predict", json.dumps({"record": record}))
    response = connection.getresponse()
    body = json.loads(response.read())
    assert response.status == 200, body
    return body["outputs"]


def test_every_case_passes_and_survives_an_export(url, tmp_path):
    kit_directory = require_public_data("dmn")
    schema = etree.XMLSchema(etree.parse(kit_directory / "schema" / "DMN15.xsd"))
    paths = {f"model{index}": path for index, path in enumerate(sorted(kit_directory.glob("*/*/*.dmn")))}
    case_count = 0
    with Store(url) as store:
        for name, path in paths.items():
            import_version(store, path, name=name)
            export_path = export_version(store, name, format="dmn", output=tmp_path / f"{name}.xml").output
            schema.assertValid(etree.parse(export_path))
            import_version(store, export_path, name=f"{name}_exported")
        with (
            Server(store, port=0, http_port=0) as server,
            closing(HTTPConnection(server.http_address, timeout=60)) as connection,
        ):
            for name, path in paths.items():
                for record, expected in read_cases(path):
                    outputs = predict_outputs(connection, name, record)
                    assert {key: outputs[key] for key in expected} == apply_tolerance(expected), path.name
                    assert predict_outputs(connection, f"{name}_exported", record) == outputs, path.name
                    case_count += 1
    assert case_count >= 137
