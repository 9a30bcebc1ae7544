"""The PMML Extension that makes a round trip lossless by storing what PMML cannot, such as raw counts."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from msgspec import UNSET, UnsetType

from rulewood.bayes.predictor import NaiveBayes
from rulewood.core.predictor import Predictor
from rulewood.exchange.codec.base import StoredObject, from_builtins, to_builtins
from rulewood.exchange.codec.bayes import StoredNaiveBayes
from rulewood.exchange.codec.policy import StoredPolicy
from rulewood.exchange.codec.rules import StoredRuleSet
from rulewood.exchange.codec.schema import StoredSchema
from rulewood.exchange.pmml.elements import XmlElement, create_element
from rulewood.model import Model, Provenance
from rulewood.rules.ruleset import RuleSet

MODEL_EXTENSION_NAME = "rulewood-model"
_MAX_CHUNK_LENGTH = 1_000_000
"""XML parsers reject a text node larger than 10 MB."""


class _StoredModel(StoredObject, kw_only=True):
    """The extension's JSON, which has exactly one of `rules` and `bayes`."""

    schema: StoredSchema
    rules: StoredRuleSet | UnsetType = UNSET
    bayes: StoredNaiveBayes | UnsetType = UNSET
    policy: StoredPolicy | None

    def set_rules(self, rule_set: RuleSet) -> None:
        """Store `rule_set` as the predictor."""
        self.rules = StoredRuleSet.from_rule_set(rule_set)

    def set_bayes(self, predictor: NaiveBayes) -> None:
        """Store `predictor` with only its informative tables."""
        self.bayes = StoredNaiveBayes.from_predictor(
            replace(predictor, tables=tuple(predictor.informative_tables))
        )

    def to_predictor(self) -> Predictor:
        """Decode the predictor. Raise ValueError unless exactly one of `rules` and `bayes` is set."""
        if self.rules is not UNSET and self.bayes is UNSET:
            return self.rules.to_rule_set()
        if self.bayes is not UNSET and self.rules is UNSET:
            return self.bayes.to_predictor()
        raise ValueError("exactly one of the keys 'rules' and 'bayes' is required")


_PREDICTOR_SETTERS: dict[str, Callable[[_StoredModel, Any], None]] = {
    RuleSet.kind: _StoredModel.set_rules,
    NaiveBayes.kind: _StoredModel.set_bayes,
}


def build_model_extension(model: Model) -> XmlElement:
    """Build the Extension element that holds `model` as JSON.

    Unused features and the background sample are omitted, so that the export does not disclose them.
    """
    input_names = {feature.name for feature in model.input_features}
    schema = replace(
        model.schema,
        features=tuple(feature for feature in model.schema.features if feature.name in input_names),
    )
    policy = StoredPolicy.from_policy(model.policy) if model.policy else None
    stored = _StoredModel(schema=StoredSchema.from_schema(schema), policy=policy)
    _PREDICTOR_SETTERS[model.body.kind](stored, model.body)
    text = json.dumps(to_builtins(stored), separators=(",", ":"))
    chunks = (
        create_element("Piece", text=text[offset : offset + _MAX_CHUNK_LENGTH])
        for offset in range(0, len(text), _MAX_CHUNK_LENGTH)
    )
    return create_element("Extension", *chunks, extender="Rulewood", name=MODEL_EXTENSION_NAME)


def read_model_extension(extension: XmlElement) -> Model:
    """Decode the model in `extension`. Corrupt content raises a built-in exception, such as ValueError."""
    stored = from_builtins(json.loads("".join(chunk.text for chunk in extension)), _StoredModel)
    policy = stored.policy.to_policy() if stored.policy else None
    return Model(stored.schema.to_schema(), stored.to_predictor(), Provenance("pmml"), policy)
