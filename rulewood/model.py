"""A trained model: its schema, predictor, policy and provenance."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import chain
from struct import Struct
from typing import TYPE_CHECKING, Any

import numpy as np

from rulewood.core.block_scoring import score_in_blocks
from rulewood.core.column_view import AnyColumn
from rulewood.core.explainer import Explainer
from rulewood.core.output_columns import OutputColumn, list_output_columns
from rulewood.core.predictor import Predictor, Scorer
from rulewood.core.ranges import build_range_table
from rulewood.core.records import InputFlags, RecordEncoder
from rulewood.core.result import Answer, Change, Reason, ScoringResult
from rulewood.core.schema import Feature, FeatureKind, Schema
from rulewood.core.text_pool import TextPool
from rulewood.derivation.compiled import CompiledDerivation, DerivingRecordEncoder
from rulewood.errors import FieldError, ModelError, OptionError
from rulewood.explain.background import BackgroundDistribution
from rulewood.explain.computed_inputs import extend_problem
from rulewood.explain.counterfactual import CounterfactualProblem, find_counterfactual
from rulewood.explain.decision_metrics import apply_bands_to_holdout
from rulewood.explain.explanation import ModelExplanation
from rulewood.explain.objective import AdverseObjective
from rulewood.expressions.formatting import format_expression
from rulewood.flows.compiled_flow import CompiledFlow
from rulewood.flows.conditional_inputs import ConditionalInputs
from rulewood.flows.scorer import FlowScorer
from rulewood.flows.trace import FlowTrace, FlowTracer, TracedStep
from rulewood.policy.definition import APPROVE, PinnedModel, Policy, is_range_only_field
from rulewood.policy.steps import Derivation
from rulewood.rules.ruleset import RuleSet, get_rule_set
from rulewood.utils.array_types import FeatureBlock, FloatArray

if TYPE_CHECKING:
    from rulewood.data.sources import DataSource

_MIN_BLOCK_RECORDS = 6
"""Fewer records are faster to score one by one."""


@dataclass(frozen=True)
class Provenance:
    """The record of how a model was trained or imported. Every field is JSON-serializable."""

    algorithm: str
    """The name of the algorithm, such as "tree"."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The training options, by keyword."""
    fingerprint: str = ""
    """A digest of the encoded training rows."""
    data: Mapping[str, Any] = field(default_factory=dict)
    """The ingestion report: the source, the row count, and the excluded columns with their reasons."""
    evaluation: Mapping[str, Any] = field(default_factory=dict)
    """The held-out metrics. Empty if the model was not evaluated."""


class _RowBuffer(threading.local):
    """A thread-local one-row block. It is reused because allocating one costs more than matching a rule."""

    def __init__(self, feature_count: int) -> None:
        self.block: FeatureBlock = np.empty((feature_count, 1))
        self.pack_into: Callable[..., None] = Struct(f"{feature_count}d").pack_into


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A trained model that scores records and tables.

    Get one from `rulewood.train`, `rulewood.from_sklearn` or a model store. A model is immutable, and can be
    called from several threads at once.

    Attributes:
        schema: The features and the target.
        body: The fitted parameters, such as a rule set.
        provenance: The algorithm, options, data summary and metrics of training.
        policy: The policy that converts predictions to decisions, the whole of a flow, or None.
        background: A summary of the training distribution, used for reason codes, counterfactuals and drift
            monitoring, or None.
        derivation: The expressions that compute derived features from the fields that callers send, or None.
    """

    schema: Schema
    body: Predictor
    provenance: Provenance
    policy: Policy | None = None
    background: BackgroundDistribution | None = None
    derivation: Derivation | None = None

    def __repr__(self) -> str:
        if self.is_flow:
            return f"<Flow: {self.size_description}>"
        algorithm = self.provenance.algorithm
        return f"<Model of {self.schema.target.name!r}: {algorithm}, {self.body.size_description}>"

    def __reduce__(self) -> tuple[type["Model"], tuple[Any, ...]]:
        # Supports `copy` and process pools. Cached scorers are omitted, and are recompiled on first use.
        return Model, tuple(getattr(self, model_field.name) for model_field in fields(self))

    @property
    def is_flow(self) -> bool:
        """Whether this is a standalone flow, which has no target and no prediction of its own."""
        return not self.body.has_prediction

    @property
    def size_description(self) -> str:
        """A human-readable size, such as "12 rules"."""
        if not (self.is_flow and self.policy):
            return self.body.size_description
        counts = {"step": len(self.policy.steps)}
        counts |= (
            {"rule": len(self.policy.rules)} if self.policy.rules else {"output": len(self.policy.outputs)}
        )
        return ", ".join(f"{count:,} {unit}{'s' * (count != 1)}" for unit, count in counts.items())

    @cached_property
    def compiled_flow(self) -> CompiledFlow | None:
        """The compiled `policy`, or None if there is none."""
        return CompiledFlow(self, self.policy) if self.policy else None

    @cached_property
    def _computed_flow(self) -> CompiledFlow | None:
        """`compiled_flow` if the policy is computed, and otherwise None."""
        return self.compiled_flow if self.policy and self.policy.is_computed else None

    @property
    def rule_set(self) -> RuleSet | None:
        """The model's rules, or None if its kind has no rules."""
        return get_rule_set(self.body)

    def require_rule_set(self, operation: str) -> RuleSet:
        """Return the model's rules for an operation that applies only to rule sets.

        Args:
            operation: The subject of the error message, such as "SQL export".

        Raises:
            ModelError: If the model has no rules.
        """
        if self.is_flow:
            raise ModelError(f"{operation} requires a rule set, and does not apply to a flow.")
        if (rule_set := self.rule_set) is None:
            algorithm = self.provenance.algorithm
            raise ModelError(f"{operation} requires a rule set, but a {algorithm} model has no rules.")
        return rule_set

    @cached_property
    def input_features(self) -> tuple[Feature, ...]:
        """Each block row's feature: the predictor's inputs, the policy's fields, then its models' inputs.

        A feature that several of them use occurs once for each.
        """
        if self._computed_flow:
            return self._computed_flow.input_features
        return self.body.get_input_features(self.schema) + (self.policy.fields if self.policy else ())

    @cached_property
    def inputs(self) -> tuple[Feature, ...]:
        """The fields that every record or table must supply, each listed once.

        A derived feature is not one of them, but the fields that it is computed from are.
        """
        candidates = (*self.input_features, *(self.policy.fields if self.policy else ()))
        features = {feature.name: feature for feature in candidates if not is_range_only_field(feature)}
        if derivation := self.active_derivation:
            trained_features = {feature.name: feature for feature in self.schema.features}
            for step in derivation.steps:
                features.pop(step.name, None)
            for source in derivation.fields:
                features.setdefault(source.name, trained_features.get(source.name, source))
        for feature in filter(is_range_only_field, candidates):
            features.setdefault(feature.name, feature)
        return tuple(features.values())

    @cached_property
    def active_derivation(self) -> Derivation | None:
        """The part of `derivation` that `input_features` need, or None if none of them is derived."""
        return self.derivation and self.derivation.select_steps(
            feature.name for feature in self.input_features
        )

    @cached_property
    def deriver(self) -> CompiledDerivation | None:
        """The compiled `active_derivation`, or None."""
        derivation = self.active_derivation
        return CompiledDerivation.from_derivation(derivation) if derivation else None

    @cached_property
    def derived_features(self) -> tuple[Feature, ...]:
        """A feature of the type of each step of `derivation`, even if it is not in the schema."""
        return CompiledDerivation.from_derivation(self.derivation).features if self.derivation else ()

    @cached_property
    def output_columns(self) -> Sequence[OutputColumn]:
        """The columns that `predict` can return, in order. Reason columns are optional."""
        flow, policy = self._computed_flow, self.policy
        has_decisions = policy is not None and policy.has_decisions
        return list_output_columns(
            self.schema,
            self.body,
            has_decisions=has_decisions,
            policy_output_names=flow.output_columns if flow else policy.output_names if policy else (),
            has_reasons=has_decisions
            or AdverseObjective.from_policy(self.schema, self.body, self.policy) is not None,
            has_unseen=any(feature.can_be_unseen for feature in self.input_features),
            has_out_of_range=any(feature.can_be_out_of_range for feature in self.input_features),
        )

    @cached_property
    def range_table(self) -> FloatArray:
        """The allowed range and special codes of each of `input_features`, in the form that kernels read."""
        return build_range_table(self.input_features)

    @cached_property
    def predictor_scorer(self) -> Scorer:
        """The compiled predictor, without the policy."""
        return self.body.compile(self.schema)

    @cached_property
    def scorer(self) -> Scorer:
        """The compiled scorer. It applies the policy, if any, and computes no reason codes."""
        return FlowScorer(self.compiled_flow) if self.compiled_flow else self.predictor_scorer

    def get_scorer(self, reasons: bool | None) -> Scorer:
        """Return the compiled scorer for a `reasons` setting.

        Args:
            reasons: As in `predict_one`.

        Raises:
            OptionError: If `reasons` is True and the adverse outcome is unknown.
        """
        return (
            self._default_scorer if reasons is None else self._explain_all_scorer if reasons else self.scorer
        )

    @cached_property
    def _default_scorer(self) -> Scorer:
        """The scorer for `reasons=None`, which explains adverse results."""
        if flow := self._computed_flow:
            return FlowScorer(flow, None) if flow.decisions else self.scorer
        objective = AdverseObjective.from_policy(self.schema, self.body, self.policy)
        return self._explanation.create_scorer(explain_all=False) if objective else self.scorer

    @cached_property
    def _explain_all_scorer(self) -> Scorer:
        """The scorer for `reasons=True`, which explains every result."""
        if flow := self._computed_flow:
            return FlowScorer(flow, True)
        return self._explanation.create_scorer(explain_all=True)

    @cached_property
    def _explanation(self) -> ModelExplanation:
        return ModelExplanation(self, self.background, self.adverse_objective)

    def create_reason_model(self, outer_policy: Policy) -> "Model | None":
        """Return a copy that explains the predictions alone, or None if the adverse outcome is unknown.

        It has the bands of this model, or else the default cut-off, and adds the reason texts of
        `outer_policy`, the flow that runs it.
        """
        from rulewood.policy.bands import build_cut_off_bands  # Only a flow loads the parser.

        policy = (self.policy or Policy("")).keep_only_bands().add_reason_texts(outer_policy)
        if not policy.bands:
            if AdverseObjective.from_policy(self.schema, self.body, None) is None:
                return None
            policy = replace(policy, bands=build_cut_off_bands(None, self), approvals=(APPROVE,))
        return replace(self, policy=replace(policy, has_specific_reasons=True), derivation=None)

    @property
    def reason_templates(self) -> Sequence[Reason]:
        """The reasons that this model can give, which `ScoringResult.reason_indexes` refers to."""
        return (
            self._computed_flow.reason_templates
            if self._computed_flow
            else self._explanation.reason_table.reasons
        )

    @property
    def explainer(self) -> Explainer:
        """The explainer that computes each feature's contribution to `adverse_objective`."""
        return self._explanation.explainer

    @cached_property
    def adverse_objective(self) -> AdverseObjective:
        """The output that reason codes explain, and its adverse direction.

        Raises:
            OptionError: If neither the labels nor the policy identify the adverse outcome.
        """
        if objective := AdverseObjective.from_policy(self.schema, self.body, self.policy):
            return objective
        remedy = "Set `positive`, or add a policy" if self.schema.labels else "Add a policy"
        raise OptionError(f"Reason codes require a known adverse outcome. {remedy} with bands.")

    @cached_property
    def record_encoder(self) -> RecordEncoder:
        """The encoder of one record as a column of `input_features`."""
        flow = self._computed_flow
        optional_names = flow.optional_fields if flow else {}
        encoder = RecordEncoder(self.input_features, optional_names, bool(flow and flow.policy.has_dmn_nulls))
        if not (self.active_derivation and self.deriver):
            return encoder
        source_names = {source.name for source in self.active_derivation.fields}
        flagged_names = {item.name for item in self.input_features if not is_range_only_field(item)}
        return DerivingRecordEncoder(
            self.deriver,
            encoder,
            self.inputs,
            optional_names.keys() - source_names,
            source_names - flagged_names,
        )

    @cached_property
    def _text_constants(self) -> TextPool | None:
        """The pool that text inputs extend, or None if there are no text inputs."""
        has_text = any(feature.kind is FeatureKind.TEXT for feature in self.input_features)
        return self._computed_flow.context.builder.texts if has_text and self._computed_flow else None

    def create_text_pool(self) -> TextPool | None:
        """Create the pool for encoding one block's text fields, or None if there are none.

        Score the block with `scorer.bind_texts(pool)`.
        """
        return None if self._text_constants is None else TextPool(self._text_constants)

    @cached_property
    def _conditional_inputs(self) -> ConditionalInputs | None:
        """The inputs that only some rows read, or None if no model is conditional."""
        flow = self._computed_flow
        return ConditionalInputs(flow) if flow and flow.input_gates else None

    @property
    def gates_by_input(self) -> Mapping[int, set[int]]:
        """For each of `input_features` that only conditional models read, their indexes in `step_hits`."""
        return self._conditional_inputs.gates_by_input if self._conditional_inputs else {}

    @cached_property
    def _row_buffer(self) -> _RowBuffer:
        return _RowBuffer(len(self.input_features))

    def with_policy(
        self, text: str | None, resolve_model: Callable[[str], PinnedModel] | None = None
    ) -> "Model":
        """Return a copy of this model with a different policy.

        Args:
            text: The policy text, or None to remove the policy.
            resolve_model: Returns the version that a MODEL statement names. By default, only those of the
                current policy are known.

        Returns:
            A model with the same schema and predictor. Its held-out rates are at the new policy's bands.

        Raises:
            RuleTextError: If `text` has a syntax error or is invalid for this model.
            ModelError: If one of the policy's models reads a derived feature as another type.
        """
        policy = None
        if text is not None:
            from rulewood.flows.language.parser import parse_policy  # A server rarely needs the parser.

            policy = parse_policy(text, self, resolve_model or (self.policy or Policy("")).get_pinned_model)
        evaluation = apply_bands_to_holdout(self.provenance.evaluation, self.schema, self.body, policy)
        model = replace(self, policy=policy, provenance=replace(self.provenance, evaluation=evaluation))
        if model.deriver:
            model.deriver.validate_features(model.input_features)
        return model

    def warm_up(self) -> None:
        """Compile the scoring kernels now, so that later predictions have no compilation latency."""
        for row_count in (1, 2):
            self.scorer.score(np.full((len(self.input_features), row_count), np.nan))
        self.scorer.predict_answer(np.full((len(self.input_features), 1), np.nan))
        self.scorer.warm_up()
        self._default_scorer.warm_up()
        if self.deriver:
            self.deriver.derive_columns(lambda _feature, _texts: np.full(1, np.nan), 1)

    def predict_one(self, record: Mapping[str, Any], *, reasons: bool | None = None) -> Answer:
        """Score one record.

        Args:
            record: Maps the name of each feature in `inputs` to its value, or to None if the value is
                missing. Other keys are ignored.
            reasons: True computes reason codes for every result, and False for none. None computes them for
                adverse decisions. Without a policy, it does so for adverse predictions, unless the
                attribution method is sampling.

        Returns:
            The prediction, with the policy's decision and the reason codes where they apply.

        Raises:
            FieldError: If a field is absent or has an invalid value.
            OptionError: If `reasons` is True and the adverse outcome is unknown.
        """
        scorer, texts = (
            self._default_scorer if reasons is None else self.get_scorer(reasons),
            self._text_constants,
        )
        if texts is not None:
            scorer = scorer.bind_texts(texts := TextPool(texts))
        row, flags = self.record_encoder.encode(record, texts)
        row_buffer = self._row_buffer
        block = row_buffer.block
        row_buffer.pack_into(block, 0, *row)
        answer = scorer.predict_answer(block)
        return self._add_input_flags(answer, flags, record) if flags else answer

    def _add_input_flags(self, answer: Answer, flags: InputFlags, record: Mapping[str, Any]) -> Answer:
        """Return `answer` with its `missing`, `unseen` and `out_of_range` fields set from `flags`.

        Raises:
            FieldError: If `record` lacks a field of a conditional model that ran.
        """
        if self._conditional_inputs:
            record = {**record, **self.deriver.derive_record(record)} if self.deriver else record
            flags = self._conditional_inputs.flag_record(record, answer.step_hits, flags)
        # Equivalent to `answer._replace`, and five times as fast.
        return tuple.__new__(Answer, answer[:-3] + flags)

    def predict_many(
        self, records: Sequence[Mapping[str, Any]], *, reasons: bool | None = None
    ) -> list[Answer | FieldError]:
        """Score several records in one batch.

        Args:
            records: The records, each as in `predict_one`.
            reasons: As in `predict_one`.

        Returns:
            One item per record, in order: its `Answer`, or a `FieldError` if the record is invalid.
            An invalid record does not affect the others.

        Raises:
            OptionError: If `reasons` is True and the adverse outcome is unknown.
        """
        rows: list[list[float]] = []
        encoded: list[FieldError | InputFlags | None] = []
        scorer, texts, encode = self.get_scorer(reasons), self.create_text_pool(), self.record_encoder.encode
        for record in records:
            try:
                row, flags = encode(record, texts)
            except FieldError as error:
                encoded.append(error)
            else:
                encoded.append(flags)
                rows.append(row)
        shape = len(rows), len(self.input_features)
        matrix = np.fromiter(chain.from_iterable(rows), np.float64, shape[0] * shape[1]).reshape(shape)
        scorer = scorer if texts is None else scorer.bind_texts(texts)
        answers = (
            map(scorer.predict_answer, matrix.reshape(*shape, 1))
            if len(rows) < _MIN_BLOCK_RECORDS
            else iter(scorer.predict_answers(np.ascontiguousarray(matrix.T)))
        )
        outcomes: list[Answer | FieldError] = []
        for record, item in zip(records, encoded, strict=True):
            try:
                if isinstance(item, FieldError):
                    outcomes.append(item)
                else:
                    outcomes.append(
                        self._add_input_flags(next(answers), item, record) if item else next(answers)
                    )
            except FieldError as error:
                outcomes.append(error)
        return outcomes

    def trace_record(self, record: Mapping[str, Any]) -> FlowTrace:
        """Recompute every value, table row and rule of the policy or flow for one record.

        Args:
            record: As in `predict_one`.

        Returns:
            The trace, which starts with any derived features. It has nothing else without a policy.

        Raises:
            FieldError: If a field is absent or has an invalid value.
        """
        row = self.record_encoder.encode(record, texts := self.create_text_pool())[0]
        block = np.array(row, np.float64).reshape(-1, 1)
        trace = self._tracer.trace_row(block, texts) if self._tracer else FlowTrace((), ())
        if not (self.active_derivation and self.deriver):
            return trace
        expressions = {step.name: step.expression for step in self.active_derivation.steps}
        derived_steps = (
            TracedStep(name, "value", format_expression(expressions[name]), value)
            for name, value in self.deriver.derive_record(record).items()
        )
        return replace(trace, steps=(*derived_steps, *trace.steps))

    @cached_property
    def _tracer(self) -> FlowTracer | None:
        return FlowTracer(self.compiled_flow) if self.compiled_flow else None

    def predict(self, data: "DataSource", reasons: bool | None = None, **options: object) -> Any:
        """Score every row of a table.

        Args:
            data: A pandas or Polars DataFrame, a Polars LazyFrame, a file path or a SQL URL.
            reasons: As in `predict_one`, except that None adds reason code columns only if the model has a
                policy.
            **options: Options for reading `data`, such as `encoding="gbk"` or `table="loans"`.

        Returns:
            The model's output columns, with one row per input row. The result is a pandas DataFrame with the
            same index if `data` is one, and a Polars DataFrame otherwise.

        Raises:
            DataError: If `data` cannot be read.
            FieldError: If an input column is absent, has an invalid value or is entirely out of range.
            OptionError: If an option is unknown or invalid, or if `reasons` is True and the adverse outcome
                is unknown.
        """
        from rulewood.scoring import predict_table  # A server never loads Polars.

        return predict_table(self, data, reasons, options)

    def suggest_change(self, record: Mapping[str, Any]) -> Change | None:
        """Find a counterfactual: the lowest-cost change to the `CHANGEABLE` fields that is approved.

        Args:
            record: The record to change, as in `predict_one`.

        Returns:
            The new values and their decision, or None if the search finds no approval. The values are empty
            if `record` is already approved.

        Raises:
            FieldError: If a field is absent or has an invalid value.
            ModelError: If the model is not a rule set, has no policy with `CHANGEABLE` fields, or one of them
                is a computed value, a date, text, or a category that a derived feature reads.
        """
        row = self.record_encoder.encode(record, texts := self.create_text_pool())[0]
        rule_set = self.require_rule_set("Counterfactual search")
        if self.policy is None or not self.policy.changeable_fields:
            raise ModelError("To suggest a change, the policy must name fields with CHANGEABLE.")
        scorer = self.scorer if texts is None else self.scorer.bind_texts(texts)
        problem = CounterfactualProblem(
            rule_set, self.policy, self.input_features, scorer, self.adverse_objective, self.background
        )
        if self.active_derivation or self.policy.is_computed:
            fields = self.record_encoder.select_fields(record)
            problem, row = extend_problem(problem, row, self, self.deriver, fields)
        return find_counterfactual(problem, row)

    def score(
        self,
        columns: Sequence[AnyColumn],
        row_count: int,
        reasons: bool | None = False,
        texts: TextPool | None = None,
    ) -> ScoringResult:
        """Score columns that are already encoded.

        Args:
            columns: One encoded column for each of `input_features`.
            row_count: The length of each column.
            reasons: As in `predict_one`.
            texts: The pool from `create_text_pool` in which the text fields were encoded.

        Returns:
            The results as arrays.

        Raises:
            CellError: If a value is infinite.
            OptionError: If the model has text fields and `texts` is None.
        """
        scorer = self.get_scorer(reasons)
        if texts is not None:
            scorer = scorer.bind_texts(texts)
        elif self._text_constants is not None:
            raise OptionError("`texts` is None, but the model's text fields require their text pool.")
        return score_in_blocks(scorer, self.input_features, columns, row_count)
