"""A derivation compiled to a program, and the record encoder that runs it. It does not import Polars."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rulewood.core.records import InputFlags, RecordEncoder
from rulewood.core.result import OutputValue
from rulewood.core.schema import Feature, FeatureKind, create_boolean_feature
from rulewood.core.text_pool import TextPool
from rulewood.errors import CellError, ModelError
from rulewood.expressions.builder import ProgramBuilder
from rulewood.expressions.decoding import create_decoder
from rulewood.expressions.instructions import Opcode, Register
from rulewood.expressions.program import Program
from rulewood.expressions.syntax import Expression
from rulewood.expressions.typed_values import Scalar, ScalarType, describe_type
from rulewood.flows.context import InputSlot
from rulewood.flows.conversions import emit_feature_encoding
from rulewood.flows.scope import DerivationScope, FlowScope, sort_steps
from rulewood.policy.steps import Derivation, ValueStep
from rulewood.utils.array_types import ColumnArray, FloatArray, IntArray


class DerivedDictionary(NamedTuple):
    """A column of derived text, booleans or dates: its distinct values, and each row's index into them."""

    type: ScalarType
    values: list[OutputValue]
    indexes: IntArray


def compile_steps(scope: FlowScope, steps: Sequence[ValueStep]) -> dict[str, Scalar]:
    """Compile `steps` into `scope`, and return their values in the order of evaluation.

    Raises:
        RuleTextError: If a step is invalid, or its value is not a number, text, a boolean or a date.
    """
    values = {}
    for step in sort_steps(steps):
        assert isinstance(step, ValueStep)
        value = scope.values[step.name] = scope.compiler.compile_expression(step.expression)
        if not isinstance(value, Scalar) or value.type is ScalarType.NULL:
            raise step.expression.create_error(
                f"a derived feature is a number, text, a boolean or a date, not {describe_type(value)}"
            )
        values[step.name] = value
    return values


class CompiledDerivation:
    """Computes the steps of a derivation for one record or for columns.

    Attributes:
        values: The typed value of each step, in the order of evaluation.
    """

    def __init__(
        self,
        fields: Mapping[str, Feature],
        steps: Sequence[ValueStep],
        add_category: Callable[[str, Expression], object] | None = None,
    ) -> None:
        """Compile `steps` over `fields`. For `add_category`, see `FlowScope`. See also `compile_steps`."""
        self._builder = ProgramBuilder()
        self.values = compile_steps(
            DerivationScope(self._builder, fields, self._emit_input, add_category), steps
        )
        results = [value.register for value in self.values.values()]
        instructions = self._builder.list_live_instructions(results)
        slots = [instruction.argument for instruction in instructions if instruction.opcode is Opcode.INPUT]
        self._program = Program(self._builder, results, {slot: index for index, slot in enumerate(slots)})
        self._input_features: list[Feature] = [slot.feature for slot in slots]
        self._encoder = RecordEncoder(self._input_features)
        self._has_text = any(feature.kind is FeatureKind.TEXT for feature in self._input_features)
        self._decoders = [
            (name, create_decoder(Scalar(value.type, row)))
            for (name, value), row in zip(self.values.items(), self._program.result_rows, strict=True)
        ]

    @classmethod
    def from_derivation(cls, derivation: Derivation) -> "CompiledDerivation":
        """Compile every step of `derivation`."""
        return cls({field.name: field for field in derivation.fields}, derivation.steps)

    def _emit_input(self, feature: Feature) -> Register:
        """Return a register that reads a new row of the input block."""
        return self._builder.emit(Opcode.INPUT, argument=InputSlot(feature))

    @cached_property
    def features(self) -> tuple[Feature, ...]:
        """A feature of the type of each step, through which a policy can read it."""
        return tuple(_create_feature(name, value.type) for name, value in self.values.items())

    def validate_features(self, features: Sequence[Feature]) -> None:
        """Raise ModelError if one of `features` has the name of a step, and an incompatible type."""
        for feature in features:
            value, builder = self.values.get(feature.name), ProgramBuilder()
            if value and emit_feature_encoding(builder, Scalar(value.type, builder.null), feature) is None:
                raise ModelError(
                    f"The derived feature {feature.name!r} is {describe_type(value)}, "
                    f"and cannot be read as the type {feature.kind}."
                )

    def derive_record(self, record: Mapping[str, Any]) -> dict[str, OutputValue]:
        """Return the value of each step for `record`. Raise FieldError for an absent or invalid field."""
        texts = TextPool(self._builder.texts) if self._has_text else None
        block = np.array(self._encoder.encode(record, texts)[0], np.float64).reshape(-1, 1)
        registers, texts = self._program.run_row(block, (), texts)
        row = registers.ravel().tolist()
        return {name: decode(row, texts) for name, decode in self._decoders}

    def derive_columns(
        self, encode_column: Callable[[Feature, TextPool], ColumnArray], row_count: int
    ) -> dict[str, FloatArray | DerivedDictionary]:
        """Compute the column of each step. A column of numbers has NaN for null.

        Args:
            encode_column: Encodes the column of a field, and adds any text to the pool.
            row_count: The length of each column.

        Raises:
            CellError: If a value is invalid or infinite.
        """
        texts, block = TextPool(self._builder.texts), np.empty((len(self._input_features), row_count))
        for values, feature in zip(block, self._input_features, strict=True):
            values[:] = encode_column(feature, texts)
            if (is_infinite := np.isinf(values)).any():
                row = int(is_infinite.argmax())
                raise CellError(feature.name, row, f"{values[row]} is not a finite number")
        results, texts = self._program.run(block, (), texts)
        return {
            name: column if value.type is ScalarType.NUMBER else _build_dictionary(value.type, column, texts)
            for (name, value), column in zip(self.values.items(), results, strict=True)
        }


def _build_dictionary(scalar_type: ScalarType, column: FloatArray, texts: TextPool) -> DerivedDictionary:
    """Decode each distinct value of `column`."""
    codes, indexes = np.unique(column, return_inverse=True)
    decode = create_decoder(Scalar(scalar_type, 0))
    return DerivedDictionary(scalar_type, [decode([code], texts) for code in codes.tolist()], indexes)


def _create_feature(name: str, scalar_type: ScalarType) -> Feature:
    """Create the feature `name` for values of `scalar_type`."""
    if scalar_type is ScalarType.BOOLEAN:
        return create_boolean_feature(name)
    if scalar_type is ScalarType.TEXT:
        return Feature(name, FeatureKind.CATEGORY, open_ended=True)
    return Feature(name, FeatureKind(scalar_type.value), open_ended=scalar_type is ScalarType.DATE)


class DerivingRecordEncoder(RecordEncoder):
    """An encoder that computes the derived features of a record, and ignores its own values for them."""

    def __init__(
        self,
        deriver: CompiledDerivation,
        encoder: RecordEncoder,
        inputs: Sequence[Feature],
        optional_names: Collection[str],
        nullable_names: Collection[str],
    ) -> None:
        """Wrap `encoder`, which reads derived features. `inputs` are the fields that callers send.

        A null in one of `nullable_names` is not flagged as missing.
        """
        super().__init__(inputs, optional_names)
        self._nullable_names = nullable_names
        self._derive_record, self._encode_record = deriver.derive_record, encoder.encode

    def encode(
        self, record: Mapping[str, Any], texts: TextPool | None = None
    ) -> tuple[list[float], InputFlags | None]:
        try:
            fields = {name: record[name] for name in self._names}
        except KeyError:
            fields = self.select_fields(record)
        except TypeError:  # The wrapped encoder reports that `record` is not a mapping.
            return self._encode_record(record, texts)
        fields.update(self._derive_record(fields))
        row, flags = self._encode_record(fields, texts)
        if flags and flags[0]:
            flags = (tuple(name for name in flags[0] if name not in self._nullable_names), *flags[1:])
        return row, flags
