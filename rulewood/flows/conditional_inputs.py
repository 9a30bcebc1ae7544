"""The inputs of a flow's conditional models, which are required and flagged only where the model runs."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from rulewood.core.records import InputFlags, RecordEncoder
from rulewood.core.text_pool import TextPool
from rulewood.flows.compiled_flow import CompiledFlow


class ConditionalInputs:
    """Finds the inputs of `flow` that a row has read, from its step hits.

    Attributes:
        gates_by_input: For each input that not every row reads, the indexes in `step_hits` of the models of
            which one must run for it to be read.
    """

    def __init__(self, flow: CompiledFlow) -> None:
        self._flow = flow
        self.gates_by_input = {
            index: gates
            for index, feature in enumerate(flow.input_features)
            if (
                gates := {flow.input_gates[index]}
                if index in flow.input_gates
                else flow.optional_fields.get(feature.name)
            )
        }
        self._gates = sorted(set(flow.input_gates.values()))
        self._conditional_names = {flow.input_features[index].name for index in self.gates_by_input}
        self._get_reader = lru_cache(256)(self._create_reader)

    def flag_record(
        self, record: Mapping[str, Any], step_hits: Sequence[int], flags: InputFlags
    ) -> InputFlags:
        """Restrict `flags`, of all inputs, to those that were read. Raise FieldError if one is absent."""
        missing, unseen, out_of_range = flags
        if not (flagged_names := self._conditional_names.intersection(missing + unseen + out_of_range)):
            return flags
        read_names, encoder = self._get_reader(tuple([gate for gate in self._gates if step_hits[gate] >= 0]))
        if flagged_names.isdisjoint(read_names):
            is_read = read_names.__contains__
            return (
                tuple(filter(is_read, missing)),
                tuple(filter(is_read, unseen)),
                tuple(filter(is_read, out_of_range)),
            )
        # The models can encode one field differently, so only those that ran may flag it.
        return encoder.encode(record, TextPool())[1] or ((), (), ())

    def _create_reader(self, open_gates: tuple[int, ...]) -> tuple[frozenset[str], RecordEncoder]:
        """Return the names and the encoder of the inputs that are read where the `open_gates` models run."""
        features = [
            feature
            for index, feature in enumerate(self._flow.input_features)
            if index not in self.gates_by_input or not self.gates_by_input[index].isdisjoint(open_gates)
        ]
        names = frozenset(feature.name for feature in features)
        return names, RecordEncoder(features, (), self._flow.policy.has_dmn_nulls)
