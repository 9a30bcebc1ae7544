"""Detection of the rows in a CSV file or sheet that are not records: totals, units, headers and notes."""

import re
from collections.abc import Callable, Iterator, Sequence, Set

import polars as pl

from rulewood.core.values import NUMERIC_MISSING_MARKERS
from rulewood.data.readers.total_labels import FILLER, LabelColumn, find_labelled_rows
from rulewood.data.readers.total_rows import RunningTotals, is_sum_label, is_total_label

_SAMPLE_ROWS = 50
_SAMPLE_COLUMNS = 40
_LABEL_COLUMNS = 4
_MAX_UNITS_ROW_INDEX = 2
_MIN_ROWS_FOR_PARTIAL_TOTAL = 5  # With fewer, one value often equals a sum by chance.
_MAX_LABELLED_RECORDS = 100  # With more, and no total, a word such as "total" is an ordinary value.
_NUMBER = re.compile(r"[\W_]*(?:[A-Z]{3} )?\d[\d.,'’\s]*+(?:[eE][-+]?\d+)?(?:[A-Z]{3}|kr|[万亿元])?\W*")
_RULER = re.compile(r"[-=_]{3}[-=_+| ]*")
_NOTE = re.compile(
    r"^(?:#.*\s|//|\*+\s*[^\W\d]|©|\(.*\s.*\)$)|[^\W\d]\s*(?::(?:\s|$)|：)|\bpage \d|第\s*\d+\s*页"
    r"|\d (?:rows?|records?)\b|^end of |\b(?:generated|exported|printed|created) (?:on|at|by|from|\d)",
    re.IGNORECASE,
)
_SENTENCE_WORD = re.compile(
    r"\b(?:is|are|was|were|has|have|may|must|not|only|excludes?|includes?|subject to|as (?:of|at)"
    r"|(?i:confidential|internal use|unaudited|rights reserved))\b"
)
_UNIT = re.compile(
    r"[(\[（].*[)\]）]|(?:in )?(?:[$€£¥%]|k?usd|k?eur|gbp|cny|rmb|jpy|chf|dollars|euros|percent|years?|yrs?"
    r"|months?|weeks?|days?|hours?|min|kg|lbs?|km|[cm]m|°[cf]|units?|[万萬]?元|[岁歲年月天次])",
    re.IGNORECASE,
)
_SUBTOTAL_LABEL = re.compile(r"(?:sub|grand)[- ]?total:?|[合总總小][计計]：?", re.IGNORECASE)


class _Sample:
    """The first rows and columns of a table, which show what its records look like."""

    def __init__(self, batch: pl.DataFrame) -> None:
        self.frame = batch[:_SAMPLE_ROWS, :_SAMPLE_COLUMNS]
        self.rows = list(map(_strip_cells, self.frame.iter_rows()))
        self.columns = [
            [cell for cell in column if not _is_missing(cell)] for column in zip(*self.rows, strict=True)
        ]
        self.numeric_positions = [
            position
            for position, column in enumerate(self.columns)
            if column and 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in column[:12]) >= len(column[:12])
        ]
        self.text_positions = [
            position
            for position, column in enumerate(self.columns)
            if position not in self.numeric_positions and 2 * len(column) >= sum(map(any, self.rows))
        ]
        min_count = max(len(self.rows) - 1, 3)
        self.constants = [
            next((cell for cell in column[:2] if column.count(cell) >= min_count), None)
            for column in self.columns
        ]


class NonRecordDetector:
    """A classifier for the rows of one pass over a table.

    Args:
        header_rows: The title rows and the header, which may recur among the data.
        read_batches: Starts another pass over the same unfiltered batches.
    """

    def __init__(
        self, header_rows: Sequence[Sequence[str]], read_batches: Callable[[], Iterator[pl.DataFrame]]
    ) -> None:
        # A record can equal a header of numbers, such as the 0, 1, 2 that pandas writes by default.
        self._header_keys = {
            key for key in map(_build_row_key, header_rows) if not all(map(_NUMBER.fullmatch, key))
        }
        headers = enumerate(header_rows[-1] if header_rows else ())
        self._first_header = next(((position, text) for position, text in headers if text.strip()), None)
        self._read_batches = read_batches
        self._batch_index, self._row_count = -1, 0
        self._labelled_record_count, self._has_totals = 0, False
        self._previous_row: list[str] = []

    def classify_rows(self, batch: pl.DataFrame, ragged_rows: Set[int], is_last: bool) -> dict[int, str]:
        """Return the index and the kind of each row of the next batch that is not a record.

        Args:
            batch: The rows, including blank ones. Columns are String or Float64, with null for no value.
            ragged_rows: The indexes of the rows that had too few or too many fields.
            is_last: Whether this is the final batch.
        """
        self._batch_index += 1
        if batch.width < 2 or not batch.height:
            return {}
        if is_first := not self._row_count:
            self._sample = _Sample(batch)
            self._totals = RunningTotals(self._read_batches, self._sample.numeric_positions)
            self._label_columns = [
                LabelColumn.from_batch(batch, position, self._sample.constants[position])
                for position in sorted({0, *self._sample.text_positions[:_LABEL_COLUMNS]})
            ]
        footer_start = _find_footer_start(batch, ragged_rows) if is_last else batch.height + 1
        first_rows = range(min(_MAX_UNITS_ROW_INDEX + 1, batch.height) if is_first else 0)
        last_rows = range(max(footer_start - 1, 0), batch.height)
        kinds = dict.fromkeys(_find_blank_rows(batch), "blank")
        candidates = {
            *self._find_header_rows(batch),
            *_find_text_rows(batch),
            *self._find_labelled_rows(batch),
        }
        indexes = sorted(candidates.union(ragged_rows, first_rows, last_rows) - kinds.keys())
        for index, values in zip(indexes, batch[indexes].iter_rows() if indexes else (), strict=True):
            cells = _strip_cells(values)
            is_top = index in first_rows and all(other in kinds for other in range(index))
            follows_gap = kinds.get(index - 1) in ("blank", "total", "note")
            if not any(cells):
                kinds[index] = "blank"
            elif _build_row_key(cells) in self._header_keys:
                kinds[index] = "repeated header"
            elif is_top and index not in ragged_rows and self._is_units_row(cells):
                kinds[index] = "units"
            elif self._is_total_row(batch, index, cells, index in last_rows):
                kinds[index], self._has_totals = "total", True
            elif self._is_note(cells, index in ragged_rows, index >= footer_start, follows_gap):
                kinds[index] = "note"
        self._row_count += batch.height
        self._previous_row = _strip_cells(batch.row(-1))
        return kinds

    def _find_header_rows(self, batch: pl.DataFrame) -> list[int]:
        """Return the indexes of the rows that start like the header."""
        if not self._first_header:
            return []
        position, text = self._first_header
        if position >= batch.width or (series := batch.to_series(position)).dtype != pl.String:
            return []
        # Concatenated files also repeat the byte-order mark.
        return ((series == text) | (series == f"\ufeff{text}")).arg_true().to_list()

    def _find_labelled_rows(self, batch: pl.DataFrame) -> list[int]:
        """Return the indexes of the rows with a word such as "total" in a leading column."""
        if self._labelled_record_count > _MAX_LABELLED_RECORDS and not self._has_totals:
            return []
        return find_labelled_rows(batch, self._label_columns)

    def _is_units_row(self, cells: list[str]) -> bool:
        """Return whether the row below the header holds units, descriptions or a ruler instead of values."""
        sample, cells = self._sample, cells[:_SAMPLE_COLUMNS]
        texts = {position: cell for position, cell in enumerate(cells) if not FILLER.fullmatch(cell)}
        if not texts:
            return any(cells) and not any(cell[:1].isalpha() for cell in cells)
        if any(
            _NUMBER.fullmatch(cell) or sample.columns[position].count(cell) > 1
            for position, cell in texts.items()
        ):
            return False
        words = [texts[position] for position in sample.numeric_positions if position in texts]
        if any(map(_UNIT.fullmatch, words)):
            return True
        return (
            not any(character.isdigit() for cell in cells for character in cell)
            and len(words) == len(sample.numeric_positions)
            and len({word for word in words if not _is_missing(word)}) >= max(2, len(words))
        )

    def _is_total_row(self, batch: pl.DataFrame, index: int, cells: list[str], is_at_end: bool) -> bool:
        """Return whether the row aggregates other rows. A label such as "Total" is not sufficient."""
        sample, cells = self._sample, cells[:_SAMPLE_COLUMNS]
        label_position = next((position for position, cell in enumerate(cells) if is_total_label(cell)), None)
        if label_position is None and not (is_at_end and self._may_be_unlabelled_total(batch, index, cells)):
            return False
        self._labelled_record_count += 1
        previous_row = _strip_cells(batch.row(index - 1)) if index else self._previous_row
        number_positions, other_positions, has_group_key = [], [], False
        for position, cell in enumerate(cells):
            if FILLER.fullmatch(cell) or _is_missing(cell) or is_total_label(cell):
                continue
            is_repeated = previous_row[position : position + 1] == [cell]
            if is_repeated and position < (label_position or 0):
                has_group_key = True
            elif position in sample.numeric_positions and _NUMBER.fullmatch(cell):
                number_positions.append(position)
            elif not (is_repeated and cell == sample.constants[position]):
                other_positions.append(position)
        if len(other_positions) > (label_position is None):
            return False
        if not number_positions:  # Formulas have no values in a workbook that was never recalculated.
            label = "" if label_position is None or has_group_key else cells[label_position]
            is_final_total = is_at_end and label.casefold().rstrip("s:") == "total"
            return bool(sample.numeric_positions and (is_final_total or _SUBTOTAL_LABEL.fullmatch(label)))
        match = self._totals.match_row(self._batch_index, index, number_positions)
        has_empty_text = any(FILLER.fullmatch(cells[position]) for position in sample.text_positions)
        has_context = has_empty_text or len(number_positions) > 1
        if label_position is None:
            is_total = match.all_match and match.has_distinctive_sum and has_context
        elif not self._has_totals and not any(map(is_sum_label, cells)):
            # "Average" is also a common rating, so a sum or a large value is no evidence.
            is_total = match.all_match_without_sums and has_context
        else:
            # The total of a filtered or rounded report can differ from the sum of its rows.
            is_partial_match = match.has_distinctive_sum or (
                is_at_end and match.large_count >= (1 if has_empty_text else 2)
            )
            is_total = (match.all_match and (match.has_exact_sum or has_context or self._has_totals)) or (
                is_partial_match and (match.all_match or len(sample.rows) > _MIN_ROWS_FOR_PARTIAL_TOTAL)
            )
        if is_total:
            self._totals.start_group()
        return is_total

    def _may_be_unlabelled_total(self, batch: pl.DataFrame, index: int, cells: list[str]) -> bool:
        """Return whether a row at the end is large enough for a total, without reading the table again."""
        sample = self._sample
        if (record_count := min(self._row_count + index, len(sample.rows))) < 3:
            return False
        rows = sample.rows[:record_count]
        return any(
            len(cell) > max(len(row[position]) for row in rows)
            if position in sample.numeric_positions
            else not cell and all(row[position] for row in rows)
            for position, cell in enumerate(cells)
        ) and self._totals.exceeds_sample(sample.frame.head(record_count), batch.slice(index, 1))

    def _is_note(self, cells: list[str], is_ragged: bool, is_in_footer: bool, follows_gap: bool) -> bool:
        """Return whether the row is free text, such as a footer or a page number.

        Args:
            cells: The row's stripped cells.
            is_ragged: Whether it had the wrong number of fields.
            is_in_footer: Whether it and all later rows are sparse.
            follows_gap: Whether the previous row is blank, a total or a note.
        """
        text, value_count = cells[0], sum(map(bool, cells))
        if all(_RULER.fullmatch(cell) for cell in cells if cell):
            return True
        if _is_missing(text) or _NUMBER.fullmatch(text):
            return False
        if (
            value_count > 1
            and not is_ragged
            and not (is_in_footer and follows_gap and value_count < len(cells))
        ):
            return False
        first_cells = [row[0] for row in self._sample.rows if any(row[1:]) and row != cells]
        if _NOTE.search(text) and 2 * sum(bool(_NOTE.search(cell)) for cell in first_cells) <= len(
            first_cells
        ):
            return True
        if not is_in_footer:
            return False
        word_count = len(text.split())
        is_prose = word_count > max((len(cell.split()) for cell in first_cells), default=1)
        # Word count alone does not distinguish a footer from a record with a long name and no other value.
        is_misplaced = 0 in self._sample.numeric_positions
        is_sentence = is_prose and word_count >= 4 and (is_misplaced or bool(_SENTENCE_WORD.search(text)))
        if is_ragged and value_count == 1:
            return follows_gap or is_sentence or (is_prose and is_misplaced)
        if is_ragged:
            return follows_gap and (is_prose or text not in first_cells) and not re.search(r"\d", text)
        if not follows_gap:
            return is_sentence and bool(first_cells)
        has_number = any(_NUMBER.fullmatch(cells[position]) for position in self._sample.numeric_positions)
        return is_misplaced or (is_prose and not has_number and not _is_proper_name(text))


def _is_proper_name(text: str) -> bool:
    """Return whether `text` is capitalized like "Bank of New York", and has no word typical of a footer."""
    return not _SENTENCE_WORD.search(text) and not any(
        word.islower() for word in text.split() if len(word) > 3
    )


def _find_blank_rows(batch: pl.DataFrame) -> pl.Series:
    """Return the indexes of the rows whose cells are all null or whitespace."""
    first_column = batch.to_series()
    indexes = first_column.is_null().arg_true()
    if first_column.dtype == pl.String:
        indexes.append((first_column == " ").arg_true())
    return _filter_empty_tails(batch, indexes)


def _find_text_rows(batch: pl.DataFrame) -> pl.Series:
    """Return the indexes of the rows whose only value is text in the first cell that may be a note."""
    indexes = _filter_empty_tails(batch, batch.to_series(-1).is_null().arg_true())
    if indexes.is_empty():
        return indexes
    texts = batch.to_series().gather(indexes).cast(pl.String)
    return indexes.filter(texts.str.contains(r"[\s:：©页]|^[-=_*/]{2}"))


def _filter_empty_tails(batch: pl.DataFrame, indexes: pl.Series) -> pl.Series:
    """Return the `indexes` of the rows that have only nulls and whitespace after the first cell."""
    for position in range(1, batch.width):
        if indexes.is_empty():
            break
        values = batch.to_series(position).gather(indexes)
        is_empty = values.str.strip_chars() == "" if values.dtype == pl.String else values.is_null()
        indexes = indexes.filter(is_empty.fill_null(True))
    return indexes


def _find_footer_start(batch: pl.DataFrame, ragged_rows: Set[int]) -> int:
    """Return the index of the first of the trailing rows that are ragged, sparse or labelled as totals."""
    max_value_count, stop = min(batch.width - 1, 2), max(batch.height - _SAMPLE_ROWS, 0)
    for index in range(batch.height - 1, stop - 1, -1):
        values = [cell for cell in _strip_cells(batch.row(index)) if cell]
        if len(values) > max_value_count and index not in ragged_rows and not is_total_label(values[0]):
            return index + 1
    return stop


def _strip_cells(values: Sequence[object]) -> list[str]:
    """Convert a row to stripped strings, with an empty string for null."""
    return ["" if value is None else str(value).strip() for value in values]


def _build_row_key(cells: Sequence[str]) -> tuple[str, ...]:
    """Return the non-empty cells, without case, padding or a byte-order mark, for comparing rows."""
    return tuple(key for cell in cells if (key := cell.strip('\ufeff" \t').casefold()))


def _is_missing(cell: str) -> bool:
    """Return whether `cell` is a missing-value marker."""
    return cell.casefold() in NUMERIC_MISSING_MARKERS
