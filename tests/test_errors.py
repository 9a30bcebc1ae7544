"""Library messages refer to options by their Python keywords, which a front end can reformat."""

import pytest

import rulewood
from rulewood.errors import OptionError, format_option_references
from rulewood.synthetic import loan_applications


def format_as_tag(name, value):
    return f"<{name}|{value}>"


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Set `max_rules`.", "Set <max_rules|None>."),
        ("Set `prune='none'` or `replace_table=True`.", "Set <prune|'none'> or <replace_table|True>."),
        ("The model's `seed` and the table's `key`.", "The model's <seed|None> and the table's <key|None>."),
        ("Column 'a `seed`' needs `number`.", "Column 'a `seed`' needs <number|None>."),
        ('Column "it\'s `seed`" is absent.', 'Column "it\'s `seed`" is absent.'),
        ("Run `rulewood train`, or see `$.head`.", "Run `rulewood train`, or see `$.head`."),
    ],
)
def test_only_option_references_are_reformatted(message, expected):
    assert format_option_references(message, format_as_tag) == expected


def test_option_names_are_listed_once_in_order():
    error = OptionError("`folds=3` conflicts with `holdout`. Remove `folds`, or rename '`seed`'.")
    assert error.option_names == ("folds", "holdout")


def test_python_error_names_keyword_and_no_flag():
    with pytest.raises(OptionError, match="`max_rules") as raised:
        rulewood.train(loan_applications(50), "default", max_rules=0)
    assert raised.value.option_names == ("max_rules",)
    assert "--" not in str(raised.value)
