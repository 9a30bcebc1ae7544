"""Search for a witness: a record for which the engine computes values that satisfy given conditions."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rulewood.audit.decision_list import Conjunction
from rulewood.audit.drift import encode_or_default
from rulewood.audit.flows.condition_groups import TestedValue
from rulewood.audit.flows.probe import FlowProbe, Record
from rulewood.audit.flows.sampling import FieldSampler, convert_number, is_continuous
from rulewood.core.schema import FeatureKind
from rulewood.rules.analysis.regions import UNSEEN_EXAMPLE, compute_ranges
from rulewood.rules.atoms import FeatureAtoms
from rulewood.rules.conditions import Condition, Interval
from rulewood.utils.array_types import FloatArray

_SAMPLE_SIZE, _RESTART_COUNT, _MAX_ITERATIONS, _MAX_STALLED_ITERATIONS = 2000, 3, 16, 3
_MUTATION_COUNT, _MAX_ACCEPTANCE_TESTS = 64, 30
_STEPS_PER_RECORD, _MAX_SIMPLIFIED_FIELDS = 10, 40

_Values = dict[FlowProbe, FloatArray]


class _Term:
    """One condition on one occurrence of a value.

    Attributes:
        target: An encoded number, a category or None, which satisfies the condition if any value does.
    """

    def __init__(self, value: TestedValue, condition: Condition) -> None:
        self.value, self._matches_missing, feature = value, condition.matches_missing, value.feature
        self.target: float | str | None
        if isinstance(condition, Interval):
            atoms = FeatureAtoms(feature, [condition])
            self._ranges = compute_ranges(atoms, atoms.compute_mask(condition))
            targets = (value.domain.select_value(*bounds) for bounds in reversed(self._ranges))
            self.target = next((target for target in targets if target is not None), None)
            return
        keys = {feature.get_category_key(category) for category in condition.values}
        flags = [(feature.get_category_key(item) in keys) != condition.negated for item in feature.categories]
        # A category that only the other model lists has this model's unseen code.
        flags.append(condition.negated or not keys <= set(map(feature.get_category_key, feature.categories)))
        self._ranges = [(code, code + 1) for code, flag in enumerate(flags) if flag]
        categories = [item for item, flag in zip(feature.categories, flags, strict=False) if flag]
        self.target = next(
            iter([*categories, UNSEEN_EXAMPLE] if condition.negated else condition.values), None
        )

    def compute_distances(self, values: _Values) -> FloatArray:
        """Return 0 for each record that satisfies the condition, and otherwise a distance in (0, 2]."""
        column = values[self.value.probe][self.value.row]
        distances = np.ones(len(column))
        if self.value.feature.is_numeric and isinstance(self.target, float):
            # The distance is logarithmic, so that values of any magnitude are comparable.
            logarithms = np.arcsinh(np.append(column, self.target).clip(-1e300, 1e300) * 1e3)
            gaps = abs(logarithms[:-1] - logarithms[-1])
            distances = 0.01 + gaps / (1 + gaps)
        for low, high in self._ranges:
            distances[(column >= low) & (column < high)] = 0
        distances[np.isnan(column)] = 0 if self._matches_missing else 2
        return distances


class WitnessFinder:
    """Searches a seeded sample and the given records, then improves the nearest ones by local search.

    The local search assigns tested fields directly, mutates other fields, and applies the secant method.

    Attributes:
        records: The valid records of the sample, followed by the witnesses that have been found.
    """

    def __init__(
        self, probes: Sequence[FlowProbe], budget: float, given_records: Sequence[Record] = ()
    ) -> None:
        self._probes, self._sampler = probes, FieldSampler([probe.model for probe in probes])
        self._remaining_record_count = budget / _STEPS_PER_RECORD
        self.records, self._values = self._evaluate(
            [*self._sampler.iter_records(_SAMPLE_SIZE), *given_records]
        )

    def find_witness(
        self,
        values: Mapping[str, Sequence[TestedValue]],
        conditions: Conjunction,
        excluded: Sequence[Conjunction] = (),
        is_acceptable: Callable[[Record], bool] = lambda _: True,
    ) -> Record | None:
        """Find an acceptable record that satisfies `conditions` and none of `excluded`, or return None.

        `values` has the occurrences of each value that a condition names.
        """
        terms, *excluded_terms = (
            [_Term(value, condition) for condition in conjunction for value in values[condition.feature]]
            for conjunction in (conditions, *excluded)
        )

        def compute_distances(results: _Values) -> FloatArray:
            zeros = np.zeros(results[self._probes[0]].shape[1])
            distances = sum((term.compute_distances(results) for term in terms), zeros)
            for box in excluded_terms:
                distances = distances + (sum((term.compute_distances(results) for term in box), zeros) == 0)
            return distances

        def select_witness(records: Sequence[Record], distances: FloatArray) -> Record | None:
            matches = (records[index] for index in np.flatnonzero(distances == 0)[:_MAX_ACCEPTANCE_TESTS])
            return next(filter(is_acceptable, matches), None)

        sample_distances = compute_distances(self._values)
        if (witness := select_witness(self.records, sample_distances)) is not None:
            return witness
        nodes = {node for box in (terms, *excluded_terms) for term in box for node in term.value.nodes}
        names = [name for name in self._sampler.fields if name in nodes] or list(self._sampler.fields)
        for start in np.argsort(sample_distances, kind="stable")[:_RESTART_COUNT]:
            best, best_distance, stalled_count = self.records[start], math.inf, 0
            candidates = [{**best, **self._assign_fields(terms)}, best]
            for _ in range(_MAX_ITERATIONS):
                records, results = self._evaluate(candidates)
                distances = compute_distances(results)
                if (witness := select_witness(records, distances)) is not None:
                    self._add_witness(witness)
                    return witness
                best = records[best_index := int(distances.argmin())]
                stalled_count = 0 if distances[best_index] < best_distance else stalled_count + 1
                best_distance = distances[best_index]
                self._remaining_record_count -= len(candidates)
                if self._remaining_record_count < 0:
                    return None
                if stalled_count > _MAX_STALLED_ITERATIONS or not names:
                    break
                unsatisfied = [term for term in terms if term.compute_distances(results)[best_index]]
                candidates = [*self._iter_secant_steps(best, unsatisfied), *self._iter_mutations(best, names)]
                candidates.append(best)
        return None

    def find_example(
        self,
        values: Mapping[str, Sequence[TestedValue]],
        conditions: Conjunction,
        is_acceptable: Callable[[Record], bool] = lambda _: True,
    ) -> Record | None:
        """Find a witness as `find_witness` does, then give typical values to as many fields as possible."""
        if (witness := self.find_witness(values, conditions, (), is_acceptable)) is None:
            return None
        terms = [_Term(value, condition) for condition in conditions for value in values[condition.feature]]
        nodes, typical = {node for term in terms for node in term.value.nodes}, self.records[0]
        untested = {name: value for name, value in typical.items() if name not in nodes}
        tested = [{name: value} for name, value in typical.items() if name in nodes]
        for replacement in (
            (untested, *tested[:_MAX_SIMPLIFIED_FIELDS]) if self._remaining_record_count > 0 else ()
        ):
            records, results = self._evaluate([{**witness, **replacement}])
            self._remaining_record_count -= _MUTATION_COUNT
            if (
                records
                and not any(term.compute_distances(results)[0] for term in terms)
                and is_acceptable(records[0])
            ):
                witness = records[0]
        return witness

    def _evaluate(self, records: Sequence[Record]) -> tuple[list[Record], _Values]:
        """Return the records that every model accepts, and their values."""
        results = {probe: probe.evaluate_records(records) for probe in self._probes}
        (indexes,) = np.logical_and.reduce([is_valid for _, is_valid in results.values()]).nonzero()
        values = {probe: probe_values[:, indexes] for probe, (probe_values, _) in results.items()}
        return [records[index] for index in indexes], values

    def _add_witness(self, witness: Record) -> None:
        """Add `witness` to the sample, where it can satisfy conditions on the results of later steps."""
        self.records.append(witness)
        for probe, values in self._evaluate([witness])[1].items():
            self._values[probe] = np.hstack([self._values[probe], values])

    def _assign_fields(self, terms: Sequence[_Term]) -> dict[str, Any]:
        """Return the target of each term that tests a field itself."""
        assignments: dict[str, Any] = {}
        for term in terms:
            if field := self._sampler.fields.get(term.value.feature.name):
                if isinstance(term.target, float):
                    assignments[field.name] = convert_number(field, term.target)
                elif term.target and field.kind is FeatureKind.BOOLEAN:
                    assignments[field.name] = term.target == "true"
                else:
                    assignments[field.name] = term.target
        return assignments

    def _iter_mutations(self, record: Record, names: Sequence[str]) -> Iterator[Record]:
        """Yield copies of `record` with new values for one to three of the fields `names`."""
        sampler, random = self._sampler, self._sampler.random
        for _ in range(_MUTATION_COUNT):
            mutated_names = random.choices(names, k=random.choice((1, 1, 2, 3)))
            yield {
                **record,
                **{
                    name: sampler.draw_value(name) if random.random() < 0.95 else None
                    for name in mutated_names
                },
            }

    def _iter_secant_steps(self, record: Record, terms: Sequence[_Term]) -> Iterator[Record]:
        """Yield copies of `record` in which one field has moved toward the target of one of `terms`."""
        fields = self._sampler.fields
        for term in terms:
            value, target = term.value, term.target
            if not isinstance(target, float):
                continue
            for field in (
                item for item in fields.values() if item.name in value.nodes and is_continuous(item)
            ):
                if not math.isfinite(start := encode_or_default(field, record.get(field.name))):
                    continue
                step = 1461 if field.kind is FeatureKind.DATE else abs(start) / 2 or 1
                points = [convert_number(field, start + offset) for offset in (0, step, -step)]
                results = value.probe.evaluate_records([{**record, field.name: item} for item in points])[0]
                current, *others = results[value.row].tolist()
                for point, result in zip(points[1:], others, strict=True):
                    slope = (encode_or_default(field, point) - start) / ((result - current) or math.nan)
                    if math.isfinite(root := start + (target - current) * slope):
                        for number in round(root), round(root, 2), float(f"{root:.13g}"):
                            yield {**record, field.name: convert_number(field, number)}
