"""Options for audience size, suppression and the control group."""

from dataclasses import dataclass
from typing import Annotated

import msgspec

from rulewood.errors import OptionError
from rulewood.options import NonNegativeFloat, PositiveInt, Proportion, Seed, option

PositiveProportion = Annotated[float, msgspec.Meta(gt=0, le=1)]


@dataclass(frozen=True)
class AudienceOptions:
    """Selection."""

    top: PositiveInt | None = option(None, "Select this many rows, highest propensity first.")
    share: PositiveProportion | None = option(None, "Select this fraction of eligible rows, such as 0.1.")
    cost: NonNegativeFloat | None = option(
        None, "The cost of a contact. With `value`, only profitable rows are selected."
    )
    value: NonNegativeFloat | None = option(None, "The value of a response.")
    key: str | None = option(None, "The column that identifies a customer. Default: a hash of the row.")
    suppress_table: tuple[str, ...] = option((), "As `suppress`, for a table or view in the data's database.")
    control: Proportion = option(0.0, "The fraction of the audience to leave uncontacted as a control group.")
    seed: Seed = option(0, "The seed for tie-breaking and control group assignment.")

    def __post_init__(self) -> None:
        if (self.cost is None) != (self.value is None):
            raise OptionError("`cost` and `value` go together: give both or neither.")
        if self.top and self.share:
            raise OptionError("Give `top` or `share`, not both.")
        if not (self.top or self.share or self.cost is not None):
            raise OptionError("Specify how many to choose: `top`, `share`, or `cost` with `value`.")

    def compute_audience_size(self, row_count: int) -> int | None:
        """Return the maximum number to select from `row_count` rows, or None if only profit limits it."""
        return round(self.share * row_count) if self.share else self.top
