"""Damage to a journal file loses only the damaged entries, and the loss is reported."""

import struct

import pytest

from rulewood_service.decision_log.journal_file import JournalReader
from rulewood_service.decision_log.shipper import JournalShipper
from tests.service.decision_log.support import on_sqlite, send_prediction, start_service
from tests.service.support import wait_until

FILE_HEADER_BYTES, FRAME_HEADER_BYTES = 36, 40

pytestmark = on_sqlite


@pytest.fixture
def write_journal(store, journal, monkeypatch):
    """Return a function that leaves `entry_count` decisions in one unshipped file, and returns its path."""

    def write_entries(entry_count):
        with monkeypatch.context() as patch:
            patch.setattr("rulewood_service.decision_log.recorder.SHIP_INTERVAL_SECONDS", 600)
            patch.setattr(JournalShipper, "ship_files", lambda *_: None)
            with start_service(store, journal, sync=False) as service:
                for _ in range(entry_count):
                    send_prediction(service)
        (path,) = journal.glob("*.journal")
        return path

    return write_entries


def list_frame_offsets(data):
    """Return the offset of each frame, followed by the file size."""
    offsets = [FILE_HEADER_BYTES]
    while offsets[-1] < len(data):
        offsets.append(offsets[-1] + FRAME_HEADER_BYTES + struct.unpack_from("<I", data, offsets[-1])[0])
    return offsets


def flip_byte(data, offset, mask=0xFF):
    return data[:offset] + bytes([data[offset] ^ mask]) + data[offset + 1 :]


def list_missing_ranges(store):
    return [(error.first_sequence, error.last_sequence) for error in store.decisions.verify().errors]


def test_each_flipped_byte_loses_at_most_its_own_entry(write_journal):
    data = write_journal(3).read_bytes()
    entries, offsets = list(JournalReader(data, 1)), list_frame_offsets(data)
    assert len(entries) == 3
    for offset in range(len(data)):
        expected = [
            entry
            for entry, start, end in zip(entries, offsets, offsets[1:], strict=False)
            if not start + FRAME_HEADER_BYTES <= offset < end
        ]
        for mask in {0x01, 0xFF, data[offset]} - {0}:
            reader = JournalReader(flip_byte(data, offset, mask), 1)
            assert list(reader) == expected, (offset, mask)
            is_zeroed_last_sector = offset >= len(data) - 8 and mask == data[offset] and len(data) % 512 <= 8
            if not is_zeroed_last_sector:
                assert reader.is_damaged, (offset, mask)
                assert (reader.lost_entry_count, reader.last_sequence) == (3 - len(expected), 3)


def test_truncated_or_zero_filled_tail_is_not_damage(write_journal):
    data = write_journal(3).read_bytes()
    entries, offsets = list(JournalReader(data, 1)), list_frame_offsets(data)
    for size in range(FILE_HEADER_BYTES, len(data) + 1):
        expected = entries[: sum(end <= size for end in offsets[1:])]
        for tail in b"", bytes(4096):
            reader = JournalReader(data[:size] + tail, 1)
            assert (list(reader), reader.is_damaged) == (expected, False), (size, len(tail))


@pytest.mark.parametrize("sequence", [1, 50, 100])
def test_other_entries_are_shipped_and_loss_is_reported(store, journal, write_journal, sequence):
    path = write_journal(100)
    data = path.read_bytes()
    path.write_bytes(flip_byte(data, list_frame_offsets(data)[sequence] - 20))
    with start_service(store, journal) as service:
        wait_until(path.with_suffix(".damaged").exists)
    metrics = {sample[0].name: sample[2] for sample in service.log.collect_metrics()}
    assert (metrics["journal_lost_entries"], metrics["journal_damaged_files"]) == (1, 1)
    assert (store.decisions.count("credit"), list_missing_ranges(store)) == (99, [(sequence, sequence)])
    path.write_bytes(data)
    JournalShipper(store, journal).ship_files()
    assert (store.decisions.count("credit"), list_missing_ranges(store)) == (100, [])


def test_entries_after_overwritten_sector_are_shipped(store, journal, write_journal):
    path = write_journal(100)
    data = path.read_bytes()
    path.write_bytes(data[:4096] + bytes(1024) + data[5120:])
    (shipper := JournalShipper(store, journal)).ship_files()
    ((first, last),) = list_missing_ranges(store)
    assert store.decisions.count("credit") == 100 - shipper.lost_entry_count == 100 - (last - first + 1) > 85


@pytest.mark.parametrize("fill_byte", [b"\0", b"\xff", b"x"])
def test_destroyed_file_is_reported(store, journal, write_journal, fill_byte):
    path = write_journal(5)
    path.write_bytes(fill_byte * path.stat().st_size)
    (shipper := JournalShipper(store, journal)).ship_files()
    assert (list_missing_ranges(store), shipper.lost_entry_count) == ([(1, 1)], 1)
