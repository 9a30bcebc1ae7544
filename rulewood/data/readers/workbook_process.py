"""A script that parses a workbook under a memory limit, and writes its sheets to standard output.

The parser allocates the rectangle from the first to the last cell, and a copy of a shared string for each
cell that uses it. A failed allocation aborts the process, so a workbook without a known memory bound is
parsed in a subprocess.

The arguments are the workbook's path and the limit in bytes. The script writes a pickled list of sheet
names, then pickled replies to each sheet index on standard input. An error is written as a string.
"""

import io
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import fastexcel
from nanoarrow.ipc import StreamWriter


def iter_typed_sheets(workbook: fastexcel.ExcelReader, index: int) -> Iterator[fastexcel.ExcelSheet]:
    """Yield every cell of the sheet at `index` as text, then as floats, then as booleans."""
    for dtype in ("string", "float", "boolean"):
        yield workbook.load_sheet(index, header_row=None, skip_rows=0, dtypes=dtype)


def serve_sheets(path: Path) -> None:
    """Reply to each sheet index with its visibility and Arrow stream, as text, floats and booleans."""
    workbook = fastexcel.read_excel(path.read_bytes())
    _write_reply(workbook.sheet_names)
    for line in sys.stdin:
        for sheet in iter_typed_sheets(workbook, int(line)):
            buffer = io.BytesIO()
            if sheet.width:
                with StreamWriter.from_writable(buffer) as writer:
                    writer.write_stream(sheet)
            _write_reply((sheet.visible == "visible", buffer.getvalue()))
            del sheet, buffer


def _write_reply(reply: object) -> None:
    """Write `reply` to standard output."""
    pickle.dump(reply, sys.stdout.buffer)
    sys.stdout.buffer.flush()


def _limit_memory(limit_bytes: int) -> None:
    """Limit the address space and disable core dumps, where the platform allows it."""
    with suppress(ImportError, ValueError, OSError):  # An inherited limit may already be lower.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_AS, (limit_bytes, limit_bytes))


if __name__ == "__main__":
    _limit_memory(int(sys.argv[2]))
    try:
        serve_sheets(Path(sys.argv[1]))
    except MemoryError:
        raise
    except BaseException as error:  # A panic in the parser is not an Exception.
        _write_reply(str(error).partition("\n")[0])
