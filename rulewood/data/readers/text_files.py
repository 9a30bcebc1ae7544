"""Decompression and decoding of text files to a UTF-8 stream."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import chardet

from rulewood.data.table import get_max_decompressed_bytes
from rulewood.errors import OptionError, UnreadableSourceError

_FIRST_CHUNK_BYTES = 2**18  # Enough to detect the header and the column types.
_CHUNK_BYTES = 2**23
_MAX_ALIGNMENT_BYTES = 2**16
_SAMPLE_BLOCK_BYTES, _SAMPLE_BLOCK_COUNT = 2**15, 4
_MAX_FIELD_BLOCK_COUNT = 16
_FIELD_SEPARATOR = re.compile(rb'[,;\t\r\n"]')
# Unrestricted, chardet can detect a mainframe code page in text with only a few accented characters.
_CANDIDATE_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_CANDIDATE_ENCODINGS += ["gb18030", "big5hkscs", "cp1252"]


class TextFile:
    """A plain or gzipped text file. Its encoding is detected if `encoding` is None."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path = path
        sample = b"" if encoding else self._read_sample()
        encoding_name = encoding or chardet.detect(sample, include_encodings=_CANDIDATE_ENCODINGS)["encoding"]
        if encoding_name is None:
            raise UnreadableSourceError("It does not look like text. If it is, set `encoding`.")
        self._is_ascii = sample.isspace()  # Sampling found no other byte in the whole file.
        try:
            self.encoding = codecs.lookup(encoding_name).name.replace("ascii", "utf-8")
            "".encode(self.encoding)
        except LookupError:
            raise OptionError(f"`encoding` {encoding_name!r} is not a text encoding.") from None

    @property
    def estimated_size_bytes(self) -> int:
        """The decompressed size, assuming a gzip compression ratio of 5."""
        return self._path.stat().st_size * (5 if self._path.suffix.lower() == ".gz" else 1)

    def iter_chunks(self) -> Iterator[bytes]:
        """Yield the file as valid UTF-8 with no byte-order mark. A chunk can end in the middle of a line."""
        decoder, bytes_read = codecs.getincrementaldecoder(self.encoding)(), 0
        for raw in chain(self._iter_raw_chunks(_CHUNK_BYTES), [b""]):
            if self._is_ascii or (self.encoding == "utf-8" and raw.isascii() and not decoder.getstate()[0]):
                yield raw
            else:
                try:
                    text = decoder.decode(raw, final=not raw)
                except UnicodeError as error:
                    offset = bytes_read + getattr(error, "start", 0)
                    raise UnreadableSourceError(
                        f"Byte {offset:,} is not {self.encoding} text. Set `encoding`."
                    ) from None
                yield (text if bytes_read else text.removeprefix("\ufeff")).encode()
            bytes_read += len(raw)

    def read(self) -> str:
        """Return the entire file as a string."""
        return b"".join(self.iter_chunks()).decode()

    def _iter_raw_chunks(self, chunk_bytes: int) -> Iterator[bytes]:
        """Yield the decompressed, undecoded bytes. Raise UnreadableSourceError above the size limit."""
        is_gzipped = self._path.suffix.lower() == ".gz"
        limit, bytes_read = get_max_decompressed_bytes(self._path.stat().st_size), 0
        try:
            with gzip.open(self._path) if is_gzipped else self._path.open("rb") as file:
                while True:
                    size = chunk_bytes if bytes_read else min(_FIRST_CHUNK_BYTES, chunk_bytes)
                    if size >= _FIRST_CHUNK_BYTES and not is_gzipped:
                        # End at a nearby line break, so that the parser need not copy the chunk to trim it.
                        file.seek(bytes_read + size)
                        size += len(file.readline(_MAX_ALIGNMENT_BYTES))
                        file.seek(bytes_read)
                    if not (chunk := file.read(size)):
                        return
                    if (bytes_read := bytes_read + len(chunk)) > limit:
                        raise UnreadableSourceError(
                            f"It decompresses to more than the limit of {limit:,} bytes. Decompress it first."
                        )
                    yield chunk
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UnreadableSourceError(f"The archive is corrupt or truncated ({error}).") from None

    def _read_sample(self) -> bytes:
        """Return chardet's input: distinct non-ASCII fields, as ASCII and repetition skew its statistics."""
        blocks = self._iter_raw_chunks(_SAMPLE_BLOCK_BYTES)
        if (first_block := next(blocks, b"")).count(b"\0", 0, 1000) > 1:
            return first_block  # UTF-16 and UTF-32 cannot be split into fields as bytes.
        non_ascii_blocks = (block for block in chain([first_block], blocks) if not block.isascii())
        fields = _FIELD_SEPARATOR.split(b"".join(islice(non_ascii_blocks, _SAMPLE_BLOCK_COUNT)))
        # Complete the last field, because a block can end inside a character.
        for block in islice(blocks, _MAX_FIELD_BLOCK_COUNT):
            field_suffix, *later_fields = _FIELD_SEPARATOR.split(block, maxsplit=1)
            fields[-1] += field_suffix
            if later_fields:
                break
        return b" ".join(dict.fromkeys(field for field in fields if not field.isascii())) + b" "
