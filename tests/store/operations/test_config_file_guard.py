"""An output never replaces a file that the configuration is read from."""

import pytest

from rulewood.data.output import open_atomic_writer
from rulewood.errors import OptionError
from rulewood.exchange.rule_file import from_rules
from rulewood.utils.database import open_engine, parse_url
from rulewood_store import Store
from rulewood_store.operations import export_version
from rulewood_store.operations.decision_log import export_decisions

MODEL = from_rules("FIELD x number\nIF x < 2 THEN risk = bad\nELSE risk = good\n").model


@pytest.mark.parametrize("variable", ["RULEWOOD_STORE_FILE", "PGPASSFILE"])
def test_file_named_by_environment_variable_is_not_overwritten(tmp_path, monkeypatch, variable):
    path, symlink, url = tmp_path / "url.csv", tmp_path / "link.csv", f"sqlite:///{tmp_path}/store.db"
    path.write_text(url)
    symlink.symlink_to(path)
    monkeypatch.setenv(variable, str(path))
    with Store(url) as store:
        store.publish("credit", MODEL)
        for output in path, symlink:
            for export_format in "rules", "csv":
                with pytest.raises(OptionError, match=variable):
                    export_version(store, "credit", format=export_format, output=output)
            with pytest.raises(OptionError, match=variable):
                export_decisions(store, "credit", output=output)
        for _ in range(2):
            export_version(store, "credit", format="rules", output=tmp_path / "credit.rules")
    assert path.read_text() == url


@pytest.mark.parametrize(("backend", "option"), [("postgresql", "sslkey"), ("mysql", "read_default_file")])
def test_file_named_by_database_url_is_not_overwritten(tmp_path, backend, option):
    path = tmp_path / "secret"
    path.write_text("original")
    with pytest.raises(OptionError, match=option), open_atomic_writer(path):
        open_engine(parse_url(f"{backend}://127.0.0.1/unused?{option}={path}"))  # It does not connect.
    assert path.read_text() == "original"
