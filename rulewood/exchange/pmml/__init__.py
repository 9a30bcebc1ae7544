"""PMML 4.4 export and import."""

from rulewood.exchange.pmml.reader import from_pmml
from rulewood.exchange.pmml.writer import to_pmml

__all__ = ["from_pmml", "to_pmml"]
