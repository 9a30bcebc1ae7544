import os
from pathlib import Path

import pytest

DATA_DIRECTORY = Path(os.environ.get("RULEWOOD_TEST_DATA") or Path(__file__).parents[3] / "shared" / "data")


def require_public_data(name):
    """Return the path of a public dataset, such as "credit/credit-g.arff", or skip if it is absent."""
    if not (DATA_DIRECTORY / name).exists():
        pytest.skip(f"{name} is not in the public data directory; set RULEWOOD_TEST_DATA")
    return DATA_DIRECTORY / name
