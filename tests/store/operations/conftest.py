import pytest

from rulewood.synthetic import loan_applications
from rulewood_store import Store, operations


@pytest.fixture
def store(tmp_path, capfd, recwarn):
    """Provide an empty SQLite store, and check that the test prints nothing and emits no policy warning."""
    with Store(f"sqlite:///{tmp_path}/store.db") as sqlite_store:
        yield sqlite_store
    assert capfd.readouterr() == ("", "")
    assert "PolicyWarning" not in [warning.category.__name__ for warning in recwarn]


@pytest.fixture(scope="session")
def loans():
    return loan_applications(600)


@pytest.fixture
def train_credit(store, loans):
    """Provide a function that trains the next version of "credit" on the synthetic loans."""

    def train_next_version(**options):
        options = {"positive": "yes", "holdout": 0} | options
        return operations.train_version(store, loans, target="default", name="credit", **options)

    return train_next_version
