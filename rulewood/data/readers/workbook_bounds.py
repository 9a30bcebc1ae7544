"""An upper bound on the memory needed to parse an xlsx workbook, computed from its XML.

The bound holds only for XML in the canonical form that spreadsheet programs write, so that is verified too.
"""

import io
import re
import zipfile
import zlib
from string import ascii_uppercase, digits
from typing import NamedTuple

import polars as pl

# The parser does not read calcChain.xml, whose `c` elements are not cells.
_PARSED_MEMBER = re.compile(r"(?!xl/calcChain\.xml).*\.(?:xml|rels)", re.IGNORECASE)
_CELL_REFERENCE = re.compile(rb'<(?:c r="|dimension ref="\w+:)([A-Z]{1,3})([1-9][0-9]{0,6})"')
_SAMPLE_BYTES = 2048
_BYTES_PER_XML_BYTE, _BYTES_PER_CELL, _SHARED_STRING_COPIES = 10, 150, 6

# The patterns use ASCII classes, which compile much faster than Unicode classes.
_SPACE, _WORD, _NAME = r"[ \t\r\n]", "[[:word:]]", "[[:word:]:.-]"
# The parser preallocates `uniqueCount` shared strings.
_STRING_TABLE_TAG = f'sst(?:{_SPACE}+(?:(?:xml|mc:|count){_NAME}*="[^<"]*"|uniqueCount="[0-9]{{1,6}}"))*'
# Any local name except `c` and `sst`.
_OTHER_NAME = f"[abd-zA-Z]|{_WORD}{{2}}|[a-rt-zA-Z]{_WORD}{{2}}|s[a-rt-zA-Z]{_WORD}|[[:word:].-]{{4,}}"
_OTHER_TAG = f"""(?:{_WORD}+:)?(?:{_OTHER_NAME})(?:{_SPACE}+{_NAME}+=(?:"[^<"]*"|'[^<']*'))*"""
# Markup that may produce a non-numeric cell that the parser converts to a float: a boolean, a formula's text,
# an inline string in a value element, numeric text, rich text, or a character escape.
_CONVERTIBLE_CELL_PATTERNS = (
    ' t="(?:b|str)"| t="inlineStr"[^<]*<[^i]',
    rf"[<:]t(?:{_SPACE}[^<]*)?>{_SPACE}*[-+]?(?i-u:[.0-9]+(?:e[-+]?[0-9]+)?|nan|inf|infinity){_SPACE}*<",
    r"[<:]r[ \t\r\n>]|&#(?:[4-9][0-9];|1[0-2][0-9];|[0xX])|_x00[2-7]",
)


class BoundedArchive(NamedTuple):
    """The verified XML members of a workbook, as an uncompressed zip archive."""

    content: bytes
    has_convertible_cells: bool
    """False if reading a sheet as floats gives null for every cell that is not numeric."""


def build_bounded_archive(content: bytes, limit_bytes: int) -> BoundedArchive | None:
    """Return the XML members of a workbook as an uncompressed archive, if parsing it fits in `limit_bytes`.

    The parser then reads exactly the bytes that were verified, and does not decompress them on each pass.

    Args:
        content: The workbook file.
        limit_bytes: The memory that parsing one sheet may use.

    Returns:
        The archive, or None if `content` is not a canonical xlsx file or its bound exceeds `limit_bytes`.
    """
    try:
        members = _read_xml_members(content, limit_bytes // _BYTES_PER_XML_BYTE)
        documents = list(members.values())
        texts = pl.Series(documents, dtype=pl.Binary).cast(pl.String)
        if "xl/workbook.xml" not in members or not _fits_in_memory(documents, texts, limit_bytes):
            return None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, pl.exceptions.ComputeError):
        return None
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, xml in members.items():
            archive.writestr(name, xml)
    return BoundedArchive(
        buffer.getvalue(), any(texts.str.contains(pattern).any() for pattern in _CONVERTIBLE_CELL_PATTERNS)
    )


def _read_xml_members(content: bytes, limit_bytes: int) -> dict[str, bytes]:
    """Return the XML members of the archive `content` by name, or none if they may exceed `limit_bytes`."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = [member for member in archive.infolist() if _PARSED_MEMBER.fullmatch(member.filename)]
        # Only these two methods stop decompressing at the requested size.
        if sum(member.file_size for member in members) > limit_bytes or any(
            member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members
        ):
            return {}
        return {member.filename: archive.open(member).read(member.file_size) for member in members}


def _fits_in_memory(documents: list[bytes], texts: pl.Series, limit_bytes: int) -> bool:
    """Return whether the XML `documents`, decoded as `texts`, are canonical and fit in `limit_bytes`."""
    # The sample only estimates the last column and row. The document pattern verifies every cell.
    samples = b"".join(xml[:_SAMPLE_BYTES] + xml[-_SAMPLE_BYTES:] for xml in documents)
    columns, rows = zip((b"A", b"1"), *_CELL_REFERENCE.findall(samples), strict=True)
    column_pattern, column_count = _build_coordinate_pattern(columns, ascii_uppercase)
    row_pattern, row_count = _build_coordinate_pattern(rows, digits)
    cell_tag = f'c r="{column_pattern}{row_pattern}"(?: (?:s|t|cm|vm|ph)="{_WORD}+")*'
    tag = f"<(?:/{_NAME}+|{cell_tag}|{_STRING_TABLE_TAG}|{_OTHER_TAG}){_SPACE}*/?>"
    if not texts.str.contains(rf"^\x{{feff}}?(?:<\?xml[^<>]*\?>)?(?:[^<]|{tag})*$").all():
        return False
    max_string_bytes = 0
    for index in texts.str.contains("[<:]si[^[:word:]=]").arg_true():
        # With a namespace prefix, an element would not end at the delimiter.
        if re.search(rb"<\w+:", documents[index]):
            return False
        strings = documents[index].partition(b"<si")[2].split(b"</t></si>")
        max_string_bytes = max(max_string_bytes, max(map(len, strings)))
    shared_cell_count = int(texts.str.count_matches(' t="s"', literal=True).sum())
    return limit_bytes >= (
        _BYTES_PER_XML_BYTE * sum(map(len, documents))
        + _BYTES_PER_CELL * column_count * row_count
        + _SHARED_STRING_COPIES * shared_cell_count * max_string_bytes
    )


def _build_coordinate_pattern(coordinates: tuple[bytes, ...], alphabet: str) -> tuple[str, int]:
    """Return a pattern that matches at least `coordinates`, and an upper bound on the index it can match.

    The largest coordinate is rounded up after its first character: row 512 to 599, and column BC to BZ.
    """
    length, largest = max((len(coordinate), coordinate) for coordinate in set(coordinates))
    first_character, any_character = chr(largest[0]), f"[{alphabet[0]}-{alphabet[-1]}]"
    pattern = f"[{alphabet[0]}-{first_character}]{any_character}{{{length - 1}}}"
    if length > 1:
        pattern = f"(?:{pattern}|{any_character}{{1,{length - 1}}})"
    return pattern, (alphabet.index(first_character) + 3) * len(alphabet) ** (length - 1)
