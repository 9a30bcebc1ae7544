"""Import of a DMN file, by translating it to the text of a flow."""

import warnings

from rulewood.errors import PolicyWarning, RuleTextError
from rulewood.exchange.dmn.decision_reader import DecisionReader, create_located_error
from rulewood.exchange.dmn.flow_builder import FieldPath, FlowBuilder
from rulewood.exchange.flow_file import from_flow
from rulewood.exchange.pmml.elements import XmlElement, parse_document
from rulewood.expressions.typed_values import ScalarType
from rulewood.model import Model

_MAX_INFERENCE_PASSES, _MAX_WARNING_COUNT = 8, 20


def from_dmn(content: bytes) -> Model:
    """Import a DMN 1.1 to 1.5 file, issuing a PolicyWarning for each expression that is always null.

    Args:
        content: The XML document.

    Returns:
        A flow that has one field for each input, and one output for each decision.

    Raises:
        ModelError: If the document is invalid, or uses a construct outside the supported subset. The message
            gives the line and the element.
    """
    model, messages = read_dmn(content)
    for message in messages:
        warnings.warn(message, PolicyWarning, stacklevel=2)
    return model


def read_dmn(content: bytes) -> tuple[Model, list[str]]:
    """Import a DMN file, and return its warnings instead of issuing them. See `from_dmn`."""
    flow = _translate_document(parse_document(content, "DMN", "definitions"))
    try:
        model = from_flow("".join(f"{text}\n" for text, _, _ in flow.lines))
    except RuleTextError as error:
        _, element, line = flow.lines[min(error.line, len(flow.lines)) - 1]
        raise create_located_error(element, line, error.cause) from None
    return model, list(dict.fromkeys(flow.warnings))[:_MAX_WARNING_COUNT]


def _translate_document(root: XmlElement) -> FlowBuilder:
    """Translate `root`, repeatedly while that infers the type of an input that declares none."""
    inferred_types: dict[FieldPath, ScalarType | None] = {}
    for _ in range(_MAX_INFERENCE_PASSES):
        previous_count, reader = len(inferred_types), DecisionReader(root, inferred_types)
        reader.read_decisions()
        if len(inferred_types) == previous_count:
            break
    for path, (element, line) in reader.flow.untyped_reads.items():
        cause = f"the input {'.'.join(path)!r} has no typeRef, and its uses do not determine its type"
        raise create_located_error(element, line, cause)
    return reader.flow
