"""Applies policy options to a model, and inherits the live version's policy and protected features."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from lark import Token

from rulewood.core.column_names import ColumnResolver, normalize_name
from rulewood.core.output_columns import RULE_COLUMN, SCORE_COLUMN, parse_probability_column
from rulewood.core.schema import Feature, FeatureKind
from rulewood.core.values import format_exact_number
from rulewood.data.readers.text_files import TextFile
from rulewood.data.sources import wrap_read_errors
from rulewood.errors import ModelError, OptionError, RuleTextError, format_list
from rulewood.flows.language.fragments import normalize_text_literals
from rulewood.flows.language.outline import list_decisions, list_mentioned_names, list_model_steps
from rulewood.flows.language.step_parser import ModelResolver
from rulewood.model import Model
from rulewood.options import Proportion, option
from rulewood.policy.definition import APPROVE, Policy
from rulewood.policy.protected_columns import validate_inherited_protections, validate_model_steps
from rulewood.rules.language.formatting import quote_name, quote_value
from rulewood.rules.language.syntax import (
    get_child_tokens,
    get_token_text,
    parse_statements,
)
from rulewood.training.inherited_options import format_options, get_scale_options

_CUT_OFF_KINDS = ["cutoff", "band"]
_ELSE_KIND = "default_rule"


@dataclass(frozen=True)
class PolicyOptions:
    """Decisions (a new version inherits the live version's)."""

    policy: str | None = option(None, "A file of policy rules, bands and reason texts.")
    costs: tuple[str, ...] = option((), "5,1: the costs of approving a bad case and of declining a good one.")
    approval_rate: Proportion | None = option(None, "Set the cut-off to approve this fraction of rows.")
    cutoff: Proportion | None = option(
        None, "Decline from this probability up; with a favorable class, approve."
    )
    no_policy: bool = option(False, "Drop the live version's policy and reason texts.")
    no_reason_texts: bool = option(False, "Drop the live version's reason texts.")
    unprotect: tuple[str, ...] = option((), "A column to stop protecting.")

    def __post_init__(self) -> None:
        if (self.approval_rate is not None) + (self.cutoff is not None) + bool(self.costs) > 1:
            raise OptionError("Give only one of `costs`, `approval_rate` and `cutoff`.")
        self.read_policy_text()  # Fail before training if the file is unreadable.

    def read_policy_text(self) -> str | None:
        """Return the text of the `policy` file, or None. Raise OptionError if it has bands and a cut-off is
        set.
        """
        if self.policy is None:
            return None
        with wrap_read_errors(self.policy):
            text = normalize_text_literals(TextFile(Path(self.policy), None).read())
        if _find_statement_lines(text, ["band"]) and self.format_cut_off_statement():
            raise OptionError("A cut-off would replace the policy file's bands. Give one or the other.")
        if _find_statement_lines(text, [_ELSE_KIND]) and self.format_cut_off_statement():
            raise OptionError("The policy file's ELSE decides every remaining case, so it has no cut-off.")
        return text

    def format_cut_off_statement(self) -> str | None:
        """Return the CUTOFF statement for `costs`, `approval_rate` or `cutoff`, or None if none is set."""
        if self.costs:
            return f"CUTOFF costs {','.join(self.costs)}"
        if self.approval_rate is not None:
            return f"CUTOFF approval-rate {format_exact_number(self.approval_rate)}"
        return None if self.cutoff is None else f"CUTOFF probability {format_exact_number(self.cutoff)}"


def list_policy_columns(
    options: PolicyOptions, live: Model | None, resolve_model: ModelResolver | None = None
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """List the names that the policy from `resolve_policy` may read, and those of its numeric fields.

    Raises:
        RuleTextError: The policy file has a syntax error, or names an unknown model.
    """
    policy = live.policy if live and not (options.no_policy or live.is_flow) else None
    if (text := options.read_policy_text()) is not None:
        names, numeric_names = list_mentioned_names(text), list_numeric_fields(text)
        model_steps = list_model_steps(text, resolve_model or _merge_pinned_models(live))
    else:
        fields, model_steps = (policy.explicit_fields, policy.model_steps) if policy else ((), [])
        names = [field.name for field in fields]
        numeric_names = tuple(field.name for field in fields if field.is_numeric)
    names += (feature.name for step in model_steps for feature in step.pinned.model.inputs)
    return tuple(names), numeric_names


def list_numeric_fields(text: str) -> tuple[str, ...]:
    """List the names that the FIELD statements of the policy `text` declare as numbers."""
    declarations = (get_child_tokens(node) for node in parse_statements(text) if node.data == "field")
    return tuple(
        get_token_text(name)
        for name, kind in declarations
        if get_token_text(kind).lower() == FeatureKind.NUMBER
    )


def resolve_policy(
    model: Model, live: Model | None, options: PolicyOptions, resolve_model: ModelResolver | None = None
) -> Model:
    """Return `model` with its policy and protected features resolved.

    An explicit policy, from `options` or `model`, inherits only the reason texts and the cut-off or bands
    that it lacks. Without one, the entire live policy is inherited. A cut-off option replaces any bands.
    If either model is a flow, only the protected features are inherited.

    Args:
        model: The new model.
        live: The live version to inherit from, or None.
        options: The policy options.
        resolve_model: Returns the version that a MODEL statement names. By default, only the versions that
            the policies of `model` and `live` have pinned are known.

    Raises:
        ModelError: `model` uses a protected feature, or the inherited policy does not fit it.
        OptionError: The cut-off cannot be applied.
        RuleTextError: The explicit policy is invalid.
    """
    if live is not None:
        model = add_protected_features(model, live.schema.protected)
    if options.unprotect:
        unprotected_names = ColumnResolver(
            [feature.name for feature in model.schema.protected]
        ).resolve_columns(options.unprotect)
        protected_features = tuple(
            feature for feature in model.schema.protected if feature.name not in unprotected_names
        )
        model = replace(model, schema=replace(model.schema, protected=protected_features))
    protected_names = {normalize_name(feature.name) for feature in model.schema.protected}
    read_names = set(model.body.feature_names)
    if derivation := model.derivation and model.derivation.select_steps(read_names):
        read_names.update(
            [field.name for field in derivation.fields], [step.name for step in derivation.steps]
        )
    if used_names := sorted(name for name in read_names if normalize_name(name) in protected_names):
        raise ModelError(
            f"The model uses {format_list(used_names)}, which is protected. "
            "Train it with `protected`, or give `unprotect`."
        )

    if model.is_flow:
        if live:
            validate_inherited_protections(model, live)
        return model
    live = None if live and live.is_flow else live
    text = explicit_text = (
        options.read_policy_text() if options.policy else model.policy.source if model.policy else None
    )
    cut_off_statement = options.format_cut_off_statement()
    if live and live.policy and not options.no_policy:
        inherited_text = _remove_statements(
            _declare_missing_fields(live.policy, model), ["reason"] * options.no_reason_texts
        )
        if explicit_text is None:
            text = inherited_text
        else:
            needs_cut_off = not (cut_off_statement or _find_statement_lines(explicit_text, [_ELSE_KIND]))
            if needs_cut_off and not (
                live.policy.bands or _find_statement_lines(explicit_text, _CUT_OFF_KINDS)
            ):
                raise ModelError(
                    "The new policy has no CUTOFF, BAND or ELSE, and the live version decides with ELSE, so "
                    "there is no cut-off to inherit. Add one of them, or give `cutoff`."
                )
            text = _inherit_missing_statements(
                explicit_text,
                _remove_orphaned_reasons(inherited_text, live.policy, explicit_text, model),
                [["reason"], _CUT_OFF_KINDS] if needs_cut_off else [["reason"]],
            )
    if cut_off_statement:
        text = _join_lines(
            _rebuild_approval_statement(_remove_statements(text or "", _CUT_OFF_KINDS), text or ""),
            cut_off_statement,
        )
    try:
        extended = _inherit_field_ranges(model, live, text or "")
        is_unchanged = extended is model and model.policy and text == model.policy.source
        resolved = (
            model
            if is_unchanged
            else extended.with_policy(text, resolve_model or _merge_pinned_models(live, model))
        )
    except RuleTextError as error:
        if cut_off_statement is None and (
            explicit_text is None or error.line > len(explicit_text.rstrip().split("\n"))
        ):
            raise ModelError(
                f"The live version's policy does not fit this model. {error} Give `policy` or `no_policy`."
            ) from None
        if cut_off_statement and error.line == str(text).count("\n"):
            raise OptionError(f"The cut-off cannot be used: {error.cause}.") from None
        raise
    if live and not _find_statement_lines(explicit_text or "", ["band"]):
        _validate_inherited_score_bands(resolved, live)
        if not cut_off_statement and not _find_statement_lines(explicit_text or "", ["cutoff"]):
            _validate_inherited_cut_off(resolved, live)
    if live and explicit_text is None:
        _validate_inherited_result_columns(resolved, live)
    validate_model_steps(resolved, (feature.name for feature in resolved.schema.protected))
    return resolved


def _merge_pinned_models(*models: Model | None) -> ModelResolver:
    """Create a resolver for the versions that `models` have pinned. A later model takes precedence."""
    policies = [model.policy for model in models if model and model.policy]
    return Policy(
        "", steps=tuple(step for policy in policies for step in policy.model_steps)
    ).get_pinned_model


def _inherit_field_ranges(model: Model, live: Model | None, text: str) -> Model:
    """Add to `model` each numeric field of the policy `text` that only `live` has a training range for."""
    if not (live and live.policy):
        return model
    known_features = (*model.schema.features, *model.schema.protected, model.schema.target)
    known_features += model.derivation.fields if model.derivation else ()
    known_keys = {normalize_name(feature.name) for feature in known_features}
    names = {name for name in list_numeric_fields(text) if normalize_name(name) not in known_keys}
    fields = tuple(
        field for field in live.policy.explicit_fields if field.name in names and field.training_range
    )
    return (
        replace(model, schema=replace(model.schema, features=model.schema.features + fields))
        if fields
        else model
    )


def _validate_inherited_cut_off(model: Model, live: Model) -> None:
    """Raise ModelError if `model` applies the inherited `CUTOFF probability` of `live` to another class."""
    if not (model.policy and live.policy and live.policy.bands):
        return
    has_probability_cut_off = any(
        statement.data == "cutoff" and get_token_text(get_child_tokens(statement)[0]).lower() == "probability"
        for statement in parse_statements(model.policy.source)
    )
    if not has_probability_cut_off:
        return
    column, live_column = (policy.bands[0].conditions[0].feature for policy in (model.policy, live.policy))
    if column != live_column and parse_probability_column(live_column) in model.schema.labels:
        raise ModelError(
            f"The live version's cut-off is on {live_column}, but this model would apply it to {column}. "
            "Give `cutoff` for the new class, or `no_policy`."
        )


def _validate_inherited_score_bands(model: Model, live: Model) -> None:
    """Raise ModelError if `model` inherited bands on `score` from a version with another point scale."""
    if (
        not (model.policy and model.policy.bands)
        or model.policy.bands[0].conditions[0].feature != SCORE_COLUMN.name
    ):
        return
    if (scale := get_scale_options(model)) != (live_scale := get_scale_options(live)):
        raise ModelError(
            f"The live version's bands on score assume {format_options(live_scale) or 'no point scale'}, "
            f"but this model has {format_options(scale) or 'none'}. Keep the scale, or give `policy` with "
            "new bands, or `cutoff`."
        )


def _validate_inherited_result_columns(model: Model, live: Model) -> None:
    """Raise ModelError if an inherited expression reads `score` or `rule`, and its meaning has changed."""
    if not (model.compiled_flow and model.compiled_flow.policy.is_computed):
        return
    column_names = model.compiled_flow.link_scoring_program(False).parameter_names
    if RULE_COLUMN.name in column_names and model.body != live.body:
        raise ModelError(
            "The live version's policy reads rule, but this model has other rules under those ids. "
            "Give `policy` or `no_policy`."
        )
    scale, live_scale = get_scale_options(model), get_scale_options(live)
    tested_text = _remove_statements(model.compiled_flow.policy.source, _CUT_OFF_KINDS)
    if scale != live_scale and SCORE_COLUMN.name in set(column_names) & set(
        list_mentioned_names(tested_text)
    ):
        raise ModelError(
            f"The live version's policy reads score with {format_options(live_scale) or 'no point scale'}, "
            f"but this model has {format_options(scale) or 'none'}. Keep the scale, or give `policy`."
        )


def _remove_orphaned_reasons(text: str, policy: Policy, explicit_text: str, model: Model) -> str:
    """Remove each REASON in `text`, the source of `policy`, for a value that `explicit_text` lacks."""
    if not policy.is_computed:
        return text
    names = {value.name for value in policy.tested_values}.difference(list_mentioned_names(explicit_text))
    kept_references = {step.pinned.reference.partition("@")[0] for step in policy.model_steps}.intersection(
        list_mentioned_names(explicit_text)
    )
    for step in policy.model_steps:
        if step.pinned.reference.partition("@")[0] not in kept_references:
            features = step.pinned.model.schema.features
            names.update(feature.name for feature in features if feature.name not in model.schema)
    removed_lines = {
        statement.meta.line
        for statement in parse_statements(text)
        if statement.data == "reason"
        and not names.isdisjoint(
            map(get_token_text, statement.scan_values(lambda token: isinstance(token, Token)))
        )
    }
    return "\n".join(line for number, line in enumerate(text.split("\n"), 1) if number not in removed_lines)


def add_protected_features(model: Model, features: Iterable[Feature]) -> Model:
    """Return `model` with `features` also protected. Its own definition wins if a name is in both."""
    protected = {feature.name: feature for feature in (*features, *model.schema.protected)}
    return replace(model, schema=replace(model.schema, protected=tuple(protected.values())))


def _inherit_missing_statements(explicit_text: str, inherited_text: str, kind_groups: list[list[str]]) -> str:
    """Append each group of inherited statements that is absent, so that omission never loosens a cut-off."""
    missing_kinds = [
        kind for kinds in kind_groups if not _find_statement_lines(explicit_text, kinds) for kind in kinds
    ]
    if not (inherited_lines := _find_statement_lines(inherited_text, missing_kinds)):
        return explicit_text
    text = _join_lines(explicit_text, *inherited_lines.values())
    if "band" in missing_kinds and (approvals := _list_used_approvals(inherited_text, text)):
        return _join_lines(text, _format_approval_statement(approvals))
    return text


def _rebuild_approval_statement(text: str, previous_text: str) -> str:
    """Rewrite APPROVAL for a new cut-off, keeping the approvals in use so that the fallback covers them."""
    text = _remove_statements(text, ["approval"])
    approvals = [decision for decision in _list_used_approvals(previous_text, text) if decision != APPROVE]
    return _join_lines(text, _format_approval_statement([APPROVE, *approvals])) if approvals else text


def _list_used_approvals(previous_text: str, text: str) -> list[str]:
    """Return the decisions declared under APPROVAL in `previous_text` that `text` can still return."""
    used_decisions = set(list_decisions(text))
    used_decisions |= {APPROVE} if _find_statement_lines(text, ["cutoff"]) else set()
    declared_approvals = (
        get_token_text(name)
        for statement in parse_statements(previous_text)
        if statement.data == "approval"
        for name in get_child_tokens(statement)
    )
    return [name for name in declared_approvals if name in used_decisions]


def _format_approval_statement(decisions: list[str]) -> str:
    """Return an APPROVAL statement that lists `decisions`."""
    return f"APPROVAL {', '.join(map(quote_value, decisions))}"


def _declare_missing_fields(policy: Policy, model: Model) -> str:
    """Return the policy source with a FIELD statement for each undeclared field that `model` lacks."""
    known_features = [*model.schema.features, *model.schema.protected, *model.derived_features]
    known_features += model.derivation.fields if model.derivation else ()
    known_features += (feature for step in policy.model_steps for feature in step.pinned.model.inputs)
    declared_names = {feature.name for feature in known_features}
    declared_names |= {
        get_token_text(get_child_tokens(statement)[0])
        for statement in parse_statements(policy.source)
        if statement.data == "field"
    }
    declarations = [
        f"FIELD {quote_name(field.name)} {field.kind}"
        + f" {{{', '.join(map(quote_value, field.categories))}}}" * field.can_be_unseen
        for field in policy.explicit_fields
        if field.name not in declared_names
    ]
    return _join_lines(policy.source, *declarations) if declarations else policy.source


def _find_statement_lines(text: str, kinds: list[str]) -> dict[int, str]:
    """Return the source line of each statement of one of `kinds`, keyed by 1-based line number."""
    lines = text.split("\n")
    return {
        statement.meta.line: lines[statement.meta.line - 1]
        for statement in parse_statements(text)
        if statement.data in kinds
    }


def _remove_statements(text: str, kinds: list[str]) -> str:
    """Return `text` without the statements of `kinds`."""
    removed_lines = _find_statement_lines(text, kinds)
    return "\n".join(
        line for line_number, line in enumerate(text.split("\n"), start=1) if line_number not in removed_lines
    )


def _join_lines(*texts: str) -> str:
    """Concatenate the non-blank `texts`, ending each with one newline."""
    return "".join(text.rstrip() + "\n" for text in texts if text.strip())
