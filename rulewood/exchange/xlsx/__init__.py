"""Export of decision tables and rule sets as a workbook, and import of the edited workbook."""

from rulewood.exchange.xlsx.reader import from_xlsx
from rulewood.exchange.xlsx.writer import to_xlsx

__all__ = ["from_xlsx", "to_xlsx"]
