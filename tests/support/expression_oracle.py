"""Random expressions, each with an independent evaluator on `decimal`, `datetime` and `str`."""

import operator
from datetime import date, timedelta
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, ROUND_HALF_UP, Decimal

FIELD_NAMES = {"number": ["a", "b", "c"], "boolean": ["f", "g"], "text": ["s", "t"], "date": ["d", "e"]}
FIELD_STATEMENTS = "".join(f"FIELD {name} {kind}\n" for kind, names in FIELD_NAMES.items() for name in names)
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
TEXTS = ["", "a", "A", "ab", "Abc ", "NA", "é", "信用", 'q"x', "a#|b"]
DATES = [date(2020, 2, 29), date(2021, 2, 28), date(2021, 3, 1), date(2020, 1, 31), date(1899, 12, 31)]


def propagate_null(function):
    return lambda *values: None if any(value is None for value in values) else function(*values)


def evaluate_and(*values):
    return False if False in values else None if None in values else True


def evaluate_or(*values):
    return True if True in values else None if None in values else False


evaluate_not = propagate_null(operator.not_)


def compare_values(symbol, left, right):
    if symbol in ("=", "!="):
        return (left == right) == (symbol == "=")
    return propagate_null(COMPARISONS[symbol])(left, right)


def round_decimal(number, digits, mode):
    return number.quantize(Decimal(1).scaleb(-digits), mode)


def count_months(start, end):
    if end < start:
        return -count_months(end, start)
    return Decimal(12 * (end.year - start.year) + end.month - start.month - (end.day < start.day))


def compute_modulo(dividend, divisor):
    return dividend - divisor * round_decimal(dividend / divisor, 0, ROUND_FLOOR) if divisor else None


def create_value(random, kind):
    match kind:
        case "number":
            return Decimal(random.choice([random.randint(-3, 3) * 50, random.randint(-999, 999)])) / 100
        case "boolean":
            return random.random() < 0.5
        case "text":
            return random.choice(TEXTS)
    return random.choice([*DATES, DATES[0] + timedelta(random.randint(-40_000, 40_000))])


def create_record(random):
    return {
        name: None if random.random() < 0.15 else create_value(random, kind)
        for kind, names in FIELD_NAMES.items()
        for name in names
    }


def convert_to_answer_value(value):
    return float(value) if isinstance(value, Decimal) else str(value) if isinstance(value, date) else value


def convert_record(record):
    return {name: convert_to_answer_value(value) for name, value in record.items()}


def format_constant(value):
    if isinstance(value, str):
        return '"' + value.replace('"', '\\"') + '"'
    if isinstance(value, date):
        return f'date("{value}")'
    return "null" if value is None else str(value).lower()


_N, _B, _T, _D = "number", "boolean", "text", "date"
_STRICT_OPERATIONS = [
    (_N, "({} + {})", (_N, _N), operator.add),
    (_N, "({} - {})", (_N, _N), operator.sub),
    (_N, "round({} * {}, 3)", (_N, _N), lambda x, y: round_decimal(x * y, 3, ROUND_HALF_UP)),
    (_N, "round({} / {}, 2)", (_N, _N), lambda x, y: round_decimal(x / y, 2, ROUND_HALF_UP) if y else None),
    (_N, "decimal({} ** 2, 2)", (_N,), lambda x: round_decimal(x * x, 2, ROUND_HALF_EVEN)),
    (
        _N,
        "round(sqrt({}), 3)",
        (_N,),
        lambda x: round_decimal(x.sqrt(), 3, ROUND_HALF_UP) if x >= 0 else None,
    ),
    (_N, "round(log({}), 3)", (_N,), lambda x: round_decimal(x.ln(), 3, ROUND_HALF_UP) if x > 0 else None),
    (
        _N,
        "round(exp(min({}, 3)), 3)",
        (_N,),
        lambda x: round_decimal(min(x, Decimal(3)).exp(), 3, ROUND_HALF_UP),
    ),
    (_N, "(-{})", (_N,), operator.neg),
    (_N, "abs({})", (_N,), abs),
    (_N, "floor({})", (_N,), lambda x: round_decimal(x, 0, ROUND_FLOOR)),
    (_N, "ceiling({})", (_N,), lambda x: round_decimal(x, 0, ROUND_CEILING)),
    (_N, "round({}, -1)", (_N,), lambda x: round_decimal(x, -1, ROUND_HALF_UP)),
    (_N, "decimal({}, 1)", (_N,), lambda x: round_decimal(x, 1, ROUND_HALF_EVEN)),
    (_N, "modulo({}, {})", (_N, _N), compute_modulo),
    (_N, "min({}, {})", (_N, _N), min),
    (_N, "max([{}, {}])", (_N, _N), max),
    (_N, "sum({}, {}, {})", (_N, _N, _N), lambda *values: sum(values)),
    (_N, "mean({}, {})", (_N, _N), lambda x, y: (x + y) / 2),
    (_N, "string length({})", (_T,), lambda text: Decimal(len(text))),
    (_N, "({}).year", (_D,), lambda day: Decimal(day.year)),
    (_N, "({}).month", (_D,), lambda day: Decimal(day.month)),
    (_N, "({}).day", (_D,), lambda day: Decimal(day.day)),
    (_N, "days_between({}, {})", (_D, _D), lambda start, end: Decimal((end - start).days)),
    (_N, "months_between({}, {})", (_D, _D), count_months),
    (_N, "years_between({}, {})", (_D, _D), lambda start, end: count_months(start, end) // 12),
    (_B, "not({})", (_B,), operator.not_),
    (_B, "contains({}, {})", (_T, _T), operator.contains),
    (_B, "starts with({}, {})", (_T, _T), str.startswith),
    (_B, "ends with({}, {})", (_T, _T), str.endswith),
    (_T, "({} + {})", (_T, _T), operator.add),
    (_T, "upper case({})", (_T,), str.upper),
    (_T, "lower case({})", (_T,), str.lower),
    (_T, 'substring({} + "xy", 2, 2)', (_T,), lambda text: (text + "xy")[1:3]),
    (_T, 'substring("xy" + {}, -2)', (_T,), lambda text: ("xy" + text)[-2:]),
    (_D, "max({}, {})", (_D, _D), max),
]
_OPERATIONS = [
    *((*operation[:3], propagate_null(operation[3])) for operation in _STRICT_OPERATIONS),
    *[(_B, "({} and {})", (_B, _B), evaluate_and), (_B, "({} or {})", (_B, _B), evaluate_or)] * 4,
    (
        _B,
        "({} between {} and {})",
        (_N, _N, _N),
        lambda x, low, high: evaluate_and(compare_values(">=", x, low), compare_values("<=", x, high)),
    ),
    (
        _B,
        "({} in ({}, > {}))",
        (_N, _N, _N),
        lambda x, item, low: evaluate_or(x == item, compare_values(">", x, low)),
    ),
    (_B, "({} in (-1..0.5])", (_N,), propagate_null(lambda x: -1 < x <= 0.5)),
    *(
        (_B, f"({{}} {symbol} {{}})", (kind, kind), lambda x, y, symbol=symbol: compare_values(symbol, x, y))
        for kind in FIELD_NAMES
        for symbol in ["=", "!=", *([] if kind == _B else COMPARISONS)]
    ),
    *(
        operation
        for kind in FIELD_NAMES
        for operation in [
            (kind, "(if {} then {} else {})", (_B, kind, kind), lambda test, x, y: x if test else y),
            (kind, "coalesce({}, {})", (kind, kind), lambda x, y: y if x is None else x),
            (kind, "{{x: {}, y: x}}.y", (kind,), lambda x: x),
            (_B, "({} = null)", (kind,), lambda x: x is None),
        ]
    ),
]


def create_expression(random, kind, depth):
    """Return a random expression of the type `kind`, and a function from a record to its value."""
    if depth and random.random() < 0.9:
        _, template, operand_kinds, function = random.choice(
            [item for item in _OPERATIONS if item[0] == kind]
        )
        operands = [create_expression(random, operand_kind, depth - 1) for operand_kind in operand_kinds]
        text = template.format(*(text for text, _ in operands))
        return text, lambda record: function(*(evaluate(record) for _, evaluate in operands))
    if random.random() < 0.7:
        name = random.choice(FIELD_NAMES[kind])
        return name, operator.itemgetter(name)
    value = create_value(random, kind)
    return format_constant(value), lambda _: value
