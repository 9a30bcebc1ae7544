"""Seeded generation of plausible and boundary values for the fields of models."""

import math
from collections.abc import Iterator, Sequence
from random import Random
from typing import Any

from rulewood.audit.flows.probe import list_nested_models
from rulewood.audit.flows.value_domains import get_field_domain
from rulewood.core.dates import format_day_number, parse_day_number
from rulewood.core.schema import Feature, FeatureKind
from rulewood.expressions.instructions import Opcode
from rulewood.model import Model
from rulewood.rules.analysis.regions import UNSEEN_EXAMPLE
from rulewood.rules.conditions import Interval

_REFERENCE_DAY = parse_day_number("2025-01-01")
_MAX_DAY_OFFSET = 36_500
_BOUNDARY_PROBABILITY = 0.5


class FieldSampler:
    """Draws values for the union of the fields of `models`.

    Attributes:
        fields: The fields by name.
    """

    def __init__(self, models: Sequence[Model]) -> None:
        self.fields = {feature.name: feature for model in models for feature in model.inputs}
        self.random = Random(0)
        self._training_ranges: dict[str, tuple[float, float]] = {}
        self._known_values: dict[str, list[Any]] = {name: [] for name in self.fields}
        self._numbers, self._texts = [0.0, 1.0, -1.0], ["", UNSEEN_EXAMPLE]
        for model in (nested for outer in models for nested in list_nested_models(outer)):
            for feature in (*model.input_features, *model.inputs):
                self._known_values.get(feature.name, []).extend(feature.categories or feature.special_codes)
                if feature.training_range:
                    self._training_ranges[feature.name] = feature.training_range
            for name, histogram in model.background.histograms.items() if model.background else ():
                self._known_values.get(name, []).extend(histogram.cuts)
        for model in models:
            self._collect_constants(model)

    def _collect_constants(self, model: Model) -> None:
        """Add the constants and thresholds of the policy of `model` to the values that are drawn."""
        if not model.compiled_flow:
            return
        builder = model.compiled_flow.context.builder
        self._texts += (builder.texts.get_text(code) or "" for code in range(len(builder.texts)))
        self._numbers += filter(math.isfinite, builder.constant_values.values())
        text_fields = {
            item.result: item.argument.feature.name
            for item in builder.instructions
            if item.opcode is Opcode.INPUT and item.argument.feature.kind is FeatureKind.TEXT
        }
        for operands in (item.operands for item in builder.instructions if item.opcode is Opcode.EQUAL):
            for register, other in operands, operands[::-1]:
                text = builder.texts.get_text(builder.constant_values.get(other, math.nan))
                if register in text_fields and text is not None:
                    self._known_values.get(text_fields[register], []).append(text)
        tables = (item.argument for item in builder.instructions if item.opcode is Opcode.MATCH)
        for condition in dict.fromkeys(item for table in tables for rule in table.rules for item in rule):
            if isinstance(condition, Interval):
                bounds = [*filter(math.isfinite, (condition.low, condition.high)), *condition.special_codes]
                self._known_values.get(condition.feature, self._numbers).extend(bounds)
            elif condition.feature in text_fields.values():
                self._known_values.get(condition.feature, []).extend(condition.values)

    def iter_records(self, record_count: int) -> Iterator[dict[str, Any]]:
        """Yield `record_count` records. The first half have only typical values, and the rest have nulls."""
        for index in range(record_count):
            is_typical = index < record_count // 2
            record = {name: self.draw_value(name, is_typical) for name in self.fields}
            if record and index > record_count * 0.9:
                record[self.random.choice(list(record))] = None
            yield record

    def draw_value(self, name: str, is_typical: bool = False) -> float | str | bool | None:
        """Draw a value of the field `name`. Unless `is_typical`, it can be negative or an unseen category."""
        feature, random, known_values = self.fields[name], self.random, self._known_values[name]
        if feature.kind is FeatureKind.BOOLEAN:
            return random.random() < 0.5
        is_boundary = not is_typical and random.random() < _BOUNDARY_PROBABILITY
        if feature.kind is FeatureKind.TEXT and (is_boundary or not known_values):
            return "".join(random.choices(self._texts, k=1 + is_boundary))
        if not is_continuous(feature):
            is_listed = known_values and (is_typical or random.random() < 0.9)
            return str(random.choice(known_values if is_listed else self._texts))
        if is_boundary and (known_values or feature.is_numeric):
            number = random.choice(known_values if known_values and random.random() < 0.8 else self._numbers)
            number = (number if isinstance(number, float) else 0) + random.choice((-1, 0, 0, 1))
        elif feature.kind is FeatureKind.DATE:
            sign = 1 if is_typical else random.choice((1, 1, -1))
            number = _REFERENCE_DAY - sign * _MAX_DAY_OFFSET * random.random() ** 2
        elif bounds := self._training_ranges.get(name):
            number = bounds[0] + (bounds[1] - bounds[0]) * random.random() ** 2
            number = round(number) if bounds[1] - bounds[0] >= 5 else float(f"{number:.3g}")
        else:
            sign = 1 if is_typical or random.random() < 0.9 else -1
            number = sign * float(f"{10 ** random.uniform(0 if is_typical else -2, 6):.2g}")
        return convert_number(feature, number)


def is_continuous(feature: Feature) -> bool:
    """Return whether `feature` is a number or a date."""
    return feature.kind in (FeatureKind.NUMBER, FeatureKind.DATE)


def convert_number(feature: Feature, number: float) -> float | str:
    """Clip the finite `number` to the bounds of `feature`, and convert it to a value of a record."""
    domain = get_field_domain(feature)
    number = min(max(number, domain.low), domain.high)
    return format_day_number(round(number)) if feature.kind is FeatureKind.DATE else float(number)
