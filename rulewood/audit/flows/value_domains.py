"""Abstract interpretation of a flow's program: a superset of the values that each register can hold."""

import math
from collections.abc import Iterable, Sequence
from datetime import date
from typing import NamedTuple

from rulewood.audit.flows.probe import list_predictor_calls
from rulewood.core.dates import parse_day_number
from rulewood.core.output_columns import PROBABILITY_PREFIX, parse_probability_column
from rulewood.core.schema import Feature, FeatureKind
from rulewood.expressions.instructions import Instruction, Opcode, Register
from rulewood.model import Model

DATE_RANGE = parse_day_number(date.min), parse_day_number(date.max)
_MAX_POINT_COUNT = 5000


class Domain(NamedTuple):
    """The numbers in [low, high] that are in `points` if it is not None, and integers if `is_integer`."""

    low: float = -math.inf
    high: float = math.inf
    is_integer: bool = False
    is_nullable: bool = True
    points: frozenset[float] | None = None

    @classmethod
    def from_points(cls, values: Iterable[float], is_nullable: bool = True) -> "Domain":
        """Create the domain of `values`, in which NaN is ignored."""
        points = frozenset(value for value in values if value == value)
        low, high = min(points, default=math.inf), max(points, default=-math.inf)
        return cls(low, high, all(float(point).is_integer() for point in points), is_nullable, points)

    def select_value(self, start: float, stop: float) -> float | None:
        """Return a member in [start, stop), preferring a short decimal, or None if there is none."""
        last = stop if stop == math.inf else math.nextafter(stop, -math.inf)
        low, high = max(start, self.low), min(last, self.high)
        if self.points is not None:
            return min((point for point in self.points if low <= point <= high), default=None)
        if low > high:
            return None
        if low <= 1 <= high:
            return 1.0
        if math.isinf(low) or math.isinf(high):
            return float(math.floor(high) if math.isinf(low) else math.ceil(low))
        middle = low / 2 + high / 2
        candidates = (round(middle, digits) for digits in range(-9, 1 if self.is_integer else 17))
        return next((item for item in candidates if low <= item <= high), None if self.is_integer else low)


_BOOLEAN = Domain(0, 1, True)
_FIXED_DOMAINS = {
    **dict.fromkeys([Opcode.LESS, Opcode.LESS_EQUAL, Opcode.NOT, Opcode.AND, Opcode.OR], _BOOLEAN),
    Opcode.EQUAL: _BOOLEAN._replace(is_nullable=False),
    Opcode.SQRT: Domain(0),
    Opcode.EXP: Domain(0),
    Opcode.YEAR: Domain(is_integer=True),
    Opcode.MONTH: Domain(1, 12, True),
    Opcode.DAY: Domain(1, 31, True),
    Opcode.DATE: Domain(is_integer=True),
    Opcode.MATCH: Domain(0, is_integer=True),
}


def compute_domains(model: Model) -> dict[Register, Domain]:
    """Compute the domain of every register of the compiled policy of `model`."""
    assert model.compiled_flow
    domains = {
        register: _get_result_domain(call.model, name)
        for call in list_predictor_calls(model)
        for name, register in call.columns.items()
    }
    for instruction in model.compiled_flow.context.builder.instructions:
        if instruction.opcode is Opcode.PARAMETER:
            domain = _get_result_domain(model, instruction.argument)
        else:
            domain = _infer_domain(instruction, [domains[operand] for operand in instruction.operands])
        for register in range(instruction.result, instruction.result + instruction.result_count):
            domains.setdefault(register, domain)
    return domains


def get_field_domain(feature: Feature) -> Domain:
    """Return the domain of the encoded values of the field `feature`."""
    is_date = feature.kind is FeatureKind.DATE
    (low, high), (minimum, maximum) = DATE_RANGE if is_date else Domain()[:2], feature.bounds or (None, None)
    edges = [low if minimum is None else minimum, high if maximum is None else maximum]
    return Domain(min(*edges, *feature.special_codes), max(*edges, *feature.special_codes), is_date)


def _get_result_domain(model: Model, column_name: str) -> Domain:
    """Return the domain of a result column of the predictor of `model`."""
    if not column_name.startswith(PROBABILITY_PREFIX):
        return Domain(is_integer=column_name == "score" and model.rule_set is not None)
    if model.rule_set and model.rule_set.has_deciding_rule and len(model.rule_set.rules) <= _MAX_POINT_COUNT:
        class_index = model.schema.labels.index(parse_probability_column(column_name))
        return Domain.from_points(rule.probabilities[class_index] for rule in model.rule_set.rules)
    return Domain(0, 1)


def _infer_domain(instruction: Instruction, operands: Sequence[Domain]) -> Domain:
    """Infer the domain of a result. Arithmetic keeps only the sign, because its results are rounded."""
    opcode, argument = instruction.opcode, instruction.argument
    is_integer = all(operand.is_integer for operand in operands)
    match opcode:
        case Opcode.CONSTANT:
            return Domain.from_points([argument], argument != argument)
        case Opcode.INPUT:
            return get_field_domain(argument.feature)
        case Opcode.LOOKUP:
            return Domain.from_points(argument)
        case Opcode.SELECT:
            return _merge_domains(operands[1:])
        case Opcode.PICK:
            return _merge_domains(operands[1:])._replace(is_nullable=True)
        case Opcode.COALESCE:
            return _merge_domains(operands)._replace(is_nullable=all(item.is_nullable for item in operands))
        case Opcode.MIN | Opcode.MAX:
            select = min if opcode is Opcode.MIN else max
            lows, highs = [item.low for item in operands], [item.high for item in operands]
            return Domain(select(lows), select(highs), is_integer)
        case Opcode.ABS:
            return Domain(0, is_integer=is_integer)
        case Opcode.FLOOR | Opcode.ROUND_HALF_EVEN | Opcode.ROUND_HALF_AWAY:
            is_integer = opcode is Opcode.FLOOR or operands[1].high <= 0
            return Domain(0 if operands[0].low >= 0 else -math.inf, is_integer=is_integer)
        case Opcode.ADD | Opcode.MULTIPLY | Opcode.DIVIDE | Opcode.SUBTRACT:
            is_nonnegative = opcode is not Opcode.SUBTRACT and all(item.low >= 0 for item in operands)
            return Domain(
                0 if is_nonnegative else -math.inf, math.inf, is_integer and opcode != Opcode.DIVIDE
            )
    return _FIXED_DOMAINS.get(opcode, Domain())


def _merge_domains(domains: Sequence[Domain]) -> Domain:
    """Return a superset of the union of `domains`."""
    lows, highs, are_integers, are_nullable, point_sets = zip(*domains, strict=True)
    points = None if None in point_sets else frozenset().union(*point_sets)
    return Domain(min(lows), max(highs), all(are_integers), any(are_nullable), points)
