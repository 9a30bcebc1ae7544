"""Encoding detection samples non-ASCII text wherever it is in a file."""

import pytest

from rulewood.data.readers.text_files import TextFile


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "gb18030"])
def test_non_ascii_field_larger_than_sample_is_decoded(tmp_path, encoding):
    phrase = "客户已经按时还清全部贷款 " if encoding == "gb18030" else "le crédit a été remboursé à Orléans "
    text = f"comment,amount\n{phrase * (140_000 // len(phrase.encode(encoding)) + 500)},1\n"
    text += "none,2\n" * 20_000
    path = tmp_path / "loans.csv"
    path.write_bytes(text.encode(encoding))
    assert TextFile(path, None).read().encode() == text.encode()
