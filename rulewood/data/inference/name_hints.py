"""Classification of column names that suggest a key or a date. The values must confirm the suggestion."""

import re
from enum import Enum, auto


class NameHint(Enum):
    """How strongly a column name suggests a kind of content."""

    NONE = auto()
    WEAK = auto()
    MODERATE = auto()
    STRONG = auto()


_WORD_BOUNDARY = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z])|(?<=[A-Za-z])(?=\d)")
_QUANTITY = (
    r"(?:seconds|secs|minutes|mins|hours|days|weeks|months|years|age|count|cnt|amount|amt|balance|income|salary"
    r"|revenue|price|value|cost|limit|total|sum|score|rate|ratio|diff|delta|gap|duration|elapsed|length|flag)"
)
_EVENT = r"(?:created|updated|modified|opened|closed|issued|applied|submitted|booked|valid|effective)"

_KEY_SUFFIX = re.compile(
    r"(?:\b(?:id|uuid|guid|key|pk)|^(?:index|idx|row|no|row ?(?:num|number|no|index|idx)|unnamed \d+)"
    r"|(?:account|acct|customer|cust|client|member|user|loan|application|phone) ?(?:id|no|nr|nbr|num|number)"
    r"|[编編序帐账帳卡证證户戶][号號])$"
)
_KEY_WORD = re.compile(r"\b(?:id|uuid|guid|pk)\b")
# An entity next to `id`, in the languages that put `id` first, or the surrogate key prefix.
_ENTITY_KEY = re.compile(
    r"\b(?:uuid|guid|pk|sk id)\b|\bid (?:(?:de|del|do|da|du|of) )?"
    r"(?:no|nr|nbr|number|(?:client|cust|user|usuari|utilisat|utent|member|membre|person|pessoa|account|acct"
    r"|cuenta|cont[ao]|compte|contra[ct]|loan|prestam|pret|emprest|applica|solicitud|order|pedido|command"
    r"|transa|produ|employ|emplead|store|tienda|loja|branch|sucursal|agen|kunde|klient|pelanggan|nasabah)\w*)"
    r"(?: \d+)?$"
)
_RATING_WORD = re.compile(r"\b(?:risk|rating|strength|quality|similarity|velocity)\b")
_MEASUREMENT_WORD = re.compile(
    rf"\b(?:{_QUANTITY}|num|n|number of|per|since|has|is|prob|probability|pct|percent|confidence)\b"
)
_WEAK_KEY = re.compile(
    r"\b(?:index|idx|row|no|nr|nbr|num|number|ref|reference|seq|serial)$|^column \d+$|^(?:key|sk)\b"
    r"|(?<!pa)(?<!val)(?<!b)(?<!\ba)id$"
)

_DATE_WORD = re.compile(
    r"\b(?:(?!(?:candi|up|man|vali|consoli|accommo|liqui)date)[a-z]*date"
    r"|datetime|timestamp|dt|dob|birthday|datum|fecha)\b"
    rf"|^(?:last )?(?!valid|effective){_EVENT}$|\blast update\b"
    r"|(?:ed|due|paid|sent|seen|expires) (?:at|on)$|日期"
)
_WEAK_DATE_WORD = re.compile(
    rf"\b(?:time|ts|epoch|unix|unixtime|utc|day|month|period|vintage|yyyymm|last|{_EVENT})\b|时间|時間"
)
# Such as `due_date_balance`, `days_since_last_update` or `paid_to_date`, but not `valid_to_date`.
_DATED_QUANTITY = re.compile(
    rf"\b{_QUANTITY}$|\b(?:since|until|per)\b|^(?!{_EVENT}\b).+ (?:to|at|on|by|from|before|after|as of) \w"
)


def get_key_hint(name: str) -> NameHint:
    """Return STRONG for `id_loan`, MODERATE for `id_check`, WEAK for `id_risk` and NONE for `id_count`."""
    words = _split_words(name)
    if name == "#" or _KEY_SUFFIX.search(words):
        return NameHint.STRONG
    if _KEY_WORD.search(words):
        if _MEASUREMENT_WORD.search(words):
            return NameHint.NONE
        if _ENTITY_KEY.search(words):
            return NameHint.STRONG
        return NameHint.WEAK if _RATING_WORD.search(words) else NameHint.MODERATE
    return NameHint.WEAK if _WEAK_KEY.search(words) else NameHint.NONE


def get_date_hint(name: str) -> NameHint:
    """Return STRONG for a name such as `opened_date`, WEAK for `event_time` and NONE for `age_at_date`."""
    words = _split_words(name)
    if _DATED_QUANTITY.search(words):
        return NameHint.NONE
    if _DATE_WORD.search(words):
        return NameHint.STRONG
    return NameHint.WEAK if _WEAK_DATE_WORD.search(words) else NameHint.NONE


def _split_words(name: str) -> str:
    """Return the words of a snake_case, camelCase or spaced `name`, in lower case and separated by spaces."""
    return " ".join(_WORD_BOUNDARY.sub(" ", name).lower().split())
