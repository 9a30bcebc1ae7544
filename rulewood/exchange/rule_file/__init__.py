"""Rule files: an editable text format for rule sets, with export and import."""

from rulewood.exchange.rule_file.importer import ImportResult, from_rules
from rulewood.exchange.rule_file.writer import ParentVersion, to_rules

__all__ = ["ImportResult", "ParentVersion", "from_rules", "to_rules"]
