"""Seeded differential tests of `decode_structs` against protobuf's parser."""

import random

import pytest
from google.protobuf.message import DecodeError
from google.protobuf.struct_pb2 import Struct

from rulewood_service.transports import struct_decoding
from rulewood_service.transports.struct_decoding import StructStatus, decode_structs

SCALARS = None, True, False, 0.0, -0.0, 1.5, -1e308, 5e-324, float("inf"), float("nan"), "", "é☃😀", "x" * 200
KEYS = "", "a", "age", "applicant.age", "clé", "k" * 31, "k" * 32, "k" * 130


def generate_members(generator, extra_values=(), depth=0):
    return {
        key: generate_members(generator, extra_values, depth + 1)
        if depth < 3 and generator.random() < 0.2
        else generator.choice((*SCALARS, *extra_values))
        for key in generator.sample(KEYS, generator.randrange(5))
    }


def serialize_members(members):
    struct = Struct()
    struct.update(members)
    return struct.SerializeToString(deterministic=True)


def generate_mutated_messages(seed, count):
    generator, messages = random.Random(seed), []
    for _ in range(count):
        data = bytearray(serialize_members(generate_members(generator)))
        for _ in range(generator.randint(1, 2)):
            index = generator.randint(0, len(data))
            removed_count = generator.choice((0, 1, 1, 1, 1, len(data)))
            data[index : index + removed_count] = generator.randbytes(generator.choice((0, 1, 1, 1, 2)))
        messages.append(bytes(data))
    return messages


def convert_struct(struct):
    """Return the dict that `decode_structs` documents for a Struct that protobuf has parsed."""
    record = {}
    for name, value in struct.fields.items():
        kind = value.WhichOneof("kind")
        placeholders = {None: b"", "null_value": None, "list_value": []}
        record[name] = placeholders[kind] if kind in placeholders else getattr(value, kind)
        if kind == "struct_value":
            record[name] = convert_struct(value.struct_value)
    return record


def normalize_value(value):
    """Return a value whose equality ignores key order, includes NaN, and distinguishes -0.0 and True."""
    if isinstance(value, dict):
        return {name: normalize_value(member) for name, member in value.items()}
    return repr(value)


def has_unknown_fields(struct):
    size = struct.ByteSize()
    struct.DiscardUnknownFields()
    return struct.ByteSize() != size


def test_valid_structs_decode_as_in_protobuf():
    generator = random.Random(1)
    messages = [serialize_members(generate_members(generator, ([], [1, "a"]))) for _ in range(1500)]
    # A concatenation is a merge, in which the last value of a key wins.
    messages += [first + second for first, second in zip(messages[:300], messages[300:600], strict=True)]
    for message, (record, status) in zip(messages, decode_structs(messages), strict=True):
        assert normalize_value(record) == normalize_value(convert_struct(Struct.FromString(message)))
        is_nested = any(isinstance(value, dict | list) for value in record.values())
        assert status == StructStatus.NESTED if is_nested else status <= StructStatus.NESTED


def test_mutated_structs_decode_as_in_protobuf():
    messages = generate_mutated_messages(2, 10_000)
    valid_count = invalid_count = accepted_count = 0
    for message, (record, status) in zip(messages, decode_structs(messages), strict=True):
        try:
            struct = Struct.FromString(message)
        except DecodeError:
            invalid_count += 1
            accepted_count += (record, status) != ({}, StructStatus.INVALID)
            continue
        # Protobuf's own implementations disagree on a map entry that has an unknown field.
        if not has_unknown_fields(struct):
            valid_count += 1
            assert status <= StructStatus.NESTED, message
            assert normalize_value(record) == normalize_value(convert_struct(struct)), message
    assert min(valid_count, invalid_count) > 1000
    # The kernel does not validate a key or value that a later one in the same entry overwrites.
    assert accepted_count <= 3


@pytest.mark.parametrize(("depth", "expected"), [(32, StructStatus.NESTED), (33, StructStatus.TOO_DEEP)])
def test_depth_limit_is_exact(depth, expected):
    members = {}
    for _ in range(depth - 1):
        members = {"a": members}
    assert [status for _, status in decode_structs([serialize_members(members), b""])] == [expected, 0]


def test_kernel_indexes_stay_in_bounds(monkeypatch):
    """Run the kernels as Python, where NumPy checks each index, on one message at a time."""
    # Empty entries have the largest ratio of output to input.
    messages = [
        *generate_mutated_messages(3, 500),
        b"\x0a\x00" * 100,
        b"\x0a" + b"\xff" * 9 + b"\x01",
        b"\x0a",
    ]
    expected = [(normalize_value(record), status) for record, status in decode_structs(messages)]
    for name, function in list(vars(struct_decoding).items()):
        if hasattr(function, "py_func"):
            monkeypatch.setattr(struct_decoding, name, function.py_func)
    results = [decode_structs([message])[0] for message in messages]
    assert [(normalize_value(record), status) for record, status in results] == expected
