"""Convert the library's option references, such as `max_rules`, to flags, such as --max-rules."""

from ast import literal_eval

from rulewood.errors import format_option_references

# Every flag of every command, as a Python keyword. It is a literal because collecting the flags would
# import every command. tests/cli/test_flags.py checks it against the commands.
_FLAG_NAME_TEXT = """
against algorithm algorithms alias alpha approval_rate base_odds base_score batch batch_records bins bootstrap
budget category clear clip combination confidence config connection_age_seconds control cost costs
customer_connections customer_key customer_table customer_timeout customers cutoff damage data days decimal
delimiter derive dialect difference discretize encoding epochs favorable feature_weight fill folds force
format gaussian group header_row heads hidden holdout host http_calls http_port id_column ignore in_database
insecure journal journal_sync json k keep_case key labels learning_rate leave_one_out limit logged lookup_keys
lookup_models max_depth max_rules merge message_bytes min_gain min_leaf min_rows min_support missing model
monotone name no_header no_inherit no_journal_sync no_log no_policy no_reason_texts no_reasons no_vacuum
number older_than ordered outcome_column output output_table patience points_to_double policy port positive
promote protected prune query reason reasons record_fields references refuse_unseen replace_table report
rescale retries scheduler seed select shadow share sheet simplify since slow_calls smoothing spare_versions
special split_seed sql sql_table stop store store_timeout_seconds stream_idle_seconds streams subject suppress
suppress_table table target tensor_rows test text time time_format tls_cert tls_client_ca tls_key tokens top
trace unprotect until validation value variance_floor vote waiting_calls weight weight_decay weighting with
workers
"""
FLAG_NAMES = frozenset(_FLAG_NAME_TEXT.split())


def format_flag(name: str) -> str:
    """Return the flag for a Python keyword: --max-rules for max_rules."""
    return "--" + name.replace("_", "-")


def format_library_text(text: str) -> str:
    """Rewrite each option reference in a library message as a flag. Other backticked words are unchanged."""
    return format_option_references(text, _format_reference)


def _format_reference(name: str, literal: str | None) -> str:
    """Return the command-line form of an option and its value, or the reference itself if it has none."""
    reference = f"`{name}`" if literal is None else f"`{name}={literal}`"
    if literal == "False":
        return format_flag(f"no_{name}") if f"no_{name}" in FLAG_NAMES else reference
    if name not in FLAG_NAMES or literal == "None":
        return reference
    flag = format_flag(name)
    if literal is None or literal == "True":
        return flag
    try:
        value = literal_eval(literal)
    except (ValueError, SyntaxError, TypeError):  # A placeholder, such as COL.
        return f"{flag} {literal}"
    import shlex  # These imports are deferred to keep start-up fast.

    from rulewood.options import to_repeated_values

    return " ".join(f"{flag} {shlex.quote(argument)}" for argument in to_repeated_values(value)) or reference
