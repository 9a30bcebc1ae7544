"""Reading of the test cases of the DMN Technology Compatibility Kit."""

import pytest
from lxml import etree

_XSI = "{http://www.w3.org/2001/XMLSchema-instance}"


def read_cases(model_path):
    """Return a (record, expected outputs) pair for each case of a model. An omitted input is null."""
    input_names = [element.get("name") for element in etree.parse(model_path).iterfind("{*}inputData")]
    return [
        (
            dict.fromkeys(input_names)
            | {node.get("name"): _read_value(node) for node in case.iterfind("{*}inputNode")},
            {
                node.get("name"): _read_value(node.find("{*}expected"))
                for node in case.iterfind("{*}resultNode")
            },
        )
        for path in sorted(model_path.parent.glob("*.xml"))
        for case in etree.parse(path).iterfind("{*}testCase")
    ]


def _read_value(node):
    if (items := node.find("{*}list")) is not None:
        return [_read_value(item) for item in items.iterfind("{*}item")]
    if components := node.findall("{*}component"):
        return {component.get("name"): _read_value(component) for component in components}
    value = node.find("{*}value")
    if value is None or value.get(f"{_XSI}nil") == "true":
        return None
    type_name = value.get(f"{_XSI}type", "").rpartition(":")[2]
    if type_name in ("decimal", "double", "integer"):
        return float(value.text)
    return value.text == "true" if type_name == "boolean" else value.text or ""


def apply_tolerance(value):
    """Return `value` with each number inside it comparing equal within 1e-8."""
    if isinstance(value, dict):
        return {name: apply_tolerance(member) for name, member in value.items()}
    if isinstance(value, list):
        return [apply_tolerance(item) for item in value]
    return pytest.approx(value, abs=1e-8, rel=0) if isinstance(value, float) else value
