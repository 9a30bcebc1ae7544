"""Model signatures, and the detection of breaking changes between versions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from msgspec import UNSET, UnsetType

from rulewood.core.schema import FeatureKind
from rulewood.errors import format_list, truncate_repr
from rulewood.exchange.codec.base import StoredObject
from rulewood.expressions.typed_values import describe_type
from rulewood.model import Model

_TEXT_TYPES = {"category", "text"}


@dataclass(frozen=True)
class ModelSignature:
    """The input fields, class labels, decisions and outputs that a model's callers depend on."""

    inputs: dict[str, str]
    """The type of each field: "number", "category", "date", "boolean" or "text"."""
    labels: tuple[str, ...]
    decisions: tuple[str, ...] = ()
    optional_inputs: tuple[str, ...] = ()
    """The fields that only conditional models read, which some records need not have."""
    outputs: Mapping[str, str] | None = None
    """The type of each output column, such as "a number". None unless the policy is computed."""
    bounds: Mapping[str, tuple[float | None, float | None]] = field(default_factory=dict)
    """The minimum and maximum of each field that declares one."""
    has_prediction: bool = True

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Derive the signature from a model's inputs, labels and policy."""
        policy = model.policy
        decisions = {clause.decision for clause in (*policy.rules, *policy.bands)} if policy else set()
        if decisions and policy and policy.fallback_decision:
            decisions.add(policy.fallback_decision)
        flow = (
            model.compiled_flow if policy and policy.is_computed and (decisions or policy.outputs) else None
        )
        return cls(
            {
                feature.name: "category" if feature.kind is FeatureKind.ORDERED else feature.kind.value
                for feature in model.inputs
            },
            model.schema.labels,
            tuple(sorted(decisions)),
            tuple(sorted(flow.optional_fields)) if flow else (),
            {name: str(describe_type(value)) for name, value in flow.output_columns.items()}
            if flow
            else None,
            {feature.name: feature.bounds for feature in model.inputs if feature.bounds},
            not model.is_flow,
        )

    def find_breaking_changes(self, old: Self) -> list[str]:
        """Describe each change that could break a caller written for the signature `old`."""
        changes = self._find_input_changes(old)
        if old.has_prediction and not self.has_prediction:
            changes.append("it gives no prediction")
        elif old.has_prediction and set(self.labels) != set(old.labels):
            before, after = (format_list(signature.labels) or "a number" for signature in (old, self))
            changes.append(f"its answers change from {before} to {after}")
        if old.decisions and not self.decisions:
            changes.append("it gives no decision")
        elif old.decisions and (new_decisions := sorted(set(self.decisions) - set(old.decisions))):
            changes.append(f"it can also decide {format_list(new_decisions)}")
        return changes + self._find_output_changes(old)

    def _find_input_changes(self, old: Self) -> list[str]:
        """Describe each change that could reject a record that `old` accepts."""
        changes = []
        new_names = [name for name in self.inputs if name not in old.inputs]
        if names := [name for name in new_names if name not in self.optional_inputs]:
            changes.append(f"it also needs {format_list(names)}")
        if names := [name for name in new_names if name in self.optional_inputs]:
            changes.append(f"it also needs {format_list(names)} for some records")
        if names := [
            name for name in old.optional_inputs if name in self.inputs and name not in self.optional_inputs
        ]:
            changes.append(f"it needs {format_list(names)} for every record")
        for name, kind in self.inputs.items():
            if (old_kind := old.inputs.get(name)) is None:
                continue
            (low, high), (old_low, old_high) = (item.bounds.get(name, (None, None)) for item in (self, old))
            if old_kind != kind and {old_kind, kind} != _TEXT_TYPES:
                changes.append(
                    f"{truncate_repr(name)} changes from a {old_kind} to a {kind}".replace(" a text", " text")
                )
            elif (low is not None and (old_low is None or low > old_low)) or (
                high is not None and (old_high is None or high < old_high)
            ):
                changes.append(f"{truncate_repr(name)} accepts a narrower range")
        return changes

    def _find_output_changes(self, old: Self) -> list[str]:
        """Describe the outputs of `old` that are removed, or have another type."""
        outputs, old_outputs = self.outputs or {}, old.outputs or {}
        removed_names = [name for name in old_outputs if name not in outputs]
        return [f"it no longer outputs {format_list(removed_names)}"] * bool(removed_names) + [
            f"the output {truncate_repr(name)} changes from {old_type} to {outputs[name]}"
            for name, old_type in old_outputs.items()
            if old_type not in ("null", outputs.get(name, old_type))
        ]


class StoredSignature(StoredObject):
    """The stored format of the column `rulewood_versions.interface`."""

    inputs: dict[str, str]
    labels: tuple[str, ...]
    decisions: tuple[str, ...] = ()
    optional_inputs: tuple[str, ...] | UnsetType = UNSET
    outputs: Mapping[str, str] | UnsetType = UNSET
    bounds: Mapping[str, tuple[float | None, float | None]] | UnsetType = UNSET
    has_prediction: bool | UnsetType = UNSET

    @classmethod
    def from_signature(cls, signature: ModelSignature) -> Self:
        """Convert a signature to its stored format."""
        return cls(
            inputs=signature.inputs,
            labels=signature.labels,
            decisions=signature.decisions,
            optional_inputs=signature.optional_inputs or UNSET,
            outputs=UNSET if signature.outputs is None else signature.outputs,
            bounds=signature.bounds or UNSET,
            has_prediction=UNSET if signature.has_prediction else False,
        )

    def to_signature(self) -> ModelSignature:
        """Convert the stored format to a `ModelSignature`."""
        return ModelSignature(
            inputs=self.inputs,
            labels=self.labels,
            decisions=self.decisions,
            optional_inputs=self.optional_inputs or (),
            outputs=None if self.outputs is UNSET else self.outputs,
            bounds=self.bounds or {},
            has_prediction=self.has_prediction is not False,
        )
