"""A reader for Weka's ARFF files, whose header declares each column's type."""

import re
from collections.abc import Iterator

import polars as pl

from rulewood.core.schema import Feature, FeatureKind
from rulewood.data.readers.text_files import TextFile
from rulewood.data.table import FrameTable, validate_column_count
from rulewood.errors import UnreadableSourceError

_UNIT_SEPARATOR = "\x1f"
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.+)", re.IGNORECASE)
_FIELD = re.compile(rf"\s*({_QUOTED}|[^,%]*?)\s*(,|%.*|$)")


def read_arff(file: TextFile) -> FrameTable:
    """Read a dense ARFF file into memory. Raise UnreadableSourceError if it is malformed or sparse."""
    text = file.read()
    if not (data_marker := re.search(r"^\s*@data.*$", text, re.IGNORECASE | re.MULTILINE)):
        raise UnreadableSourceError("An ARFF file needs a @data line, and this one has none.")
    header, types = text[: data_marker.end()].split("\n"), dict[str, str]()
    for line_number, line in enumerate(header, start=1):
        if declaration := _ATTRIBUTE.fullmatch(line.strip()):
            if (name := _unquote_text(declaration[1])) in types:
                raise UnreadableSourceError(f"Line {line_number} declares {name!r} a second time.")
            types[name] = declaration[2].lower()
    validate_column_count(len(types))
    frame = _parse_rows(text[data_marker.end() :], len(header), list(types))
    features = [
        Feature(name, FeatureKind.CATEGORY if type_name.startswith("{") else FeatureKind.NUMBER)
        for name, type_name in types.items()
        if type_name.startswith(("{", "numeric", "real", "integer"))
    ]
    return FrameTable(frame, {"format": "ARFF", "encoding": file.encoding}, features)


def _parse_rows(text: str, first_line: int, names: list[str]) -> pl.DataFrame:
    """Parse the @data section, which starts at line `first_line`, into string columns."""
    lines = pl.Series([text]).str.split("\n").explode().str.strip_chars()
    line_indexes = ((lines != "") & ~lines.str.starts_with("%")).arg_true()
    lines = lines[line_indexes]
    if (is_sparse := lines.str.starts_with("{")).any():
        raise UnreadableSourceError(
            f"Line {first_line + line_indexes[is_sparse.arg_true()[0]]} is sparse ARFF, which is not read."
        )
    # Use a delimiter that no value contains, so that the text can be parsed as unquoted CSV.
    quoted_rows = lines.str.contains("['\"%]").arg_true()
    delimited = lines.str.replace_all(",", _UNIT_SEPARATOR, literal=True)
    delimited = delimited.scatter(
        quoted_rows, [_UNIT_SEPARATOR.join(_iter_fields(line)) for line in lines[quoted_rows]]
    )
    field_counts = delimited.str.count_matches(_UNIT_SEPARATOR, literal=True) + 1
    for row in (field_counts != len(names)).arg_true().head(1):
        line = first_line + line_indexes[row]
        raise UnreadableSourceError(
            f"Line {line} has {field_counts[row]} values, but there are {len(names)} attributes."
        )
    schema, content = dict.fromkeys(names, pl.String), delimited.str.join("\n").item().encode()
    return pl.read_csv(
        content,
        has_header=False,
        separator=_UNIT_SEPARATOR,
        quote_char=None,
        schema=schema,
        raise_if_empty=False,
    )


def _iter_fields(line: str) -> Iterator[str]:
    """Yield the unquoted fields of `line`, up to any comment."""
    for match in _FIELD.finditer(line):
        yield _unquote_text(match[1])
        if match[2] != ",":
            return


def _unquote_text(text: str) -> str:
    """Remove the quotes and backslash escapes from `text`, if it is quoted."""
    return re.sub(r"\\(.)", r"\1", text[1:-1]) if re.fullmatch(_QUOTED, text) else text
