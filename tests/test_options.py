import pytest

from rulewood.audience.options import AudienceOptions
from rulewood.data.table import ReadOptions
from rulewood.errors import OptionError
from rulewood.options import build_options
from rulewood_service.runtime.limits import ServerLimits


@pytest.mark.parametrize("text", [".2", "+0.2", "00.20", "2e-1", "+.2", " 0.2"])
def test_fraction_option_accepts_equivalent_notations(text):
    assert build_options(AudienceOptions, {"control": text, "top": 5}).control == 0.2


def test_numeric_options_are_normalized_and_text_options_are_not():
    limits = build_options(ServerLimits, {"stream_idle_seconds": "5.", "streams": "+7"})
    assert (limits.stream_idle_seconds, limits.streams) == (5, 7)
    assert build_options(ReadOptions, {"table": "007"}).table == "007"


@pytest.mark.parametrize("text", ["1.", "-.2", "nan", "snan", "inf", ".", "1e999999999"])
def test_invalid_value_error_quotes_original_text(text):
    with pytest.raises(OptionError, match=f"`control` cannot be '{text}'"):
        build_options(AudienceOptions, {"control": text})


def test_zero_stream_idle_timeout_is_rejected():
    with pytest.raises(OptionError, match="`stream_idle_seconds`"):
        build_options(ServerLimits, {"stream_idle_seconds": "0"})
