"""Settings for the customer table that `Lookup` reads."""

import os
from dataclasses import dataclass
from typing import Annotated

import msgspec

from rulewood.options import option

URL_VARIABLE = "RULEWOOD_CUSTOMERS"


@dataclass(frozen=True)
class CustomerSettings:
    """Customer lookup."""

    customers: str | None = option(
        None, f"The SQL URL of the customer database. Defaults to ${URL_VARIABLE}."
    )
    customer_table: str | None = option(None, "The table or view, as NAME or SCHEMA.NAME.")
    customer_key: str | None = option(None, "The key column, of integer or text type. It should be indexed.")
    customer_timeout: Annotated[float, msgspec.Meta(ge=0.01, le=60)] = option(
        2, "The timeout for reading customer rows, in seconds."
    )
    customer_connections: Annotated[int, msgspec.Meta(ge=1, le=256)] = option(
        4, "The maximum number of database connections per worker."
    )

    @property
    def url(self) -> str | None:
        """Return the database URL from `customers`, or else from the environment."""
        return self.customers or os.environ.get(URL_VARIABLE)

    @property
    def is_enabled(self) -> bool:
        """Return whether `customers`, `customer_table` or `customer_key` is set."""
        return bool(self.customers or self.customer_table or self.customer_key)
