"""The columns `unseen` and `out_of_range` of a model inside a flow."""

from collections.abc import Sequence
from functools import partial
from itertools import compress

import numpy as np

from rulewood.core.schema import Feature
from rulewood.core.text_pool import TextPool
from rulewood.expressions.builder import ProgramBuilder
from rulewood.expressions.instructions import HostFunction, Opcode, Register
from rulewood.expressions.typed_values import Scalar, ScalarType
from rulewood.policy.fallback import FallbackTrigger
from rulewood.utils.array_types import FloatArray


def emit_flagged_names(
    builder: ProgramBuilder, trigger: FallbackTrigger, inputs: Sequence[tuple[Feature, Register]]
) -> Scalar:
    """Emit the comma-separated names of the `inputs` whose values match `trigger`, or null if none does."""
    checked_inputs = [item for item in inputs if trigger.applies_to(item[0], False)]
    compute = partial(_join_flagged_names, trigger, [feature for feature, _ in checked_inputs])
    operands = [register for _, register in checked_inputs]
    function = HostFunction(f"list {trigger.name} fields", compute)
    register = builder.emit(Opcode.HOST_CALL, *operands, argument=function) if operands else builder.null
    return Scalar(ScalarType.TEXT, register)


def _join_flagged_names(
    trigger: FallbackTrigger, features: Sequence[Feature], operands: FloatArray, texts: TextPool
) -> FloatArray:
    """Return one row with the code of each column's flagged names. `operands` has a row per feature."""
    flags = np.empty(operands.shape, np.bool_)
    for feature, values, feature_flags in zip(features, operands, flags, strict=True):
        low, high = trigger.get_allowed_range(feature)
        feature_flags[:] = ((values < low) | (values > high)) & ~np.isin(values, feature.special_codes)
    codes = np.full((1, operands.shape[1]), np.nan)
    for row in np.flatnonzero(flags.any(axis=0)):
        names = dict.fromkeys(feature.name for feature in compress(features, flags[:, row]))
        codes[0, row] = texts.add_text(", ".join(names))
    return codes
