"""Import of DMN 1.1 to 1.5 as a flow, and export of DMN 1.5."""

from rulewood.exchange.dmn.reader import from_dmn
from rulewood.exchange.dmn.writer import to_dmn

__all__ = ["from_dmn", "to_dmn"]
