"""Import a flow, rule text, model JSON, PMML or DMN as a new version. `_FORMATS` lists the formats."""

import os
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rulewood.data.readers.text_files import TextFile
from rulewood.data.sources import DataSource, wrap_read_errors
from rulewood.data.table import ReadOptions
from rulewood.errors import DataError, OptionError, format_list
from rulewood.exchange.flow_file import from_flow
from rulewood.exchange.rule_file import from_rules
from rulewood.flows.language.fragments import normalize_text_literals
from rulewood.flows.language.parser import is_flow_text
from rulewood.model import Model
from rulewood.options import validate_option_names
from rulewood.policy.lint import lint_policy
from rulewood.policy.protected_columns import list_used_protected_names
from rulewood.training.inheritance import PolicyOptions, resolve_policy
from rulewood_store.documents import MAX_DOCUMENT_BYTES, from_document
from rulewood_store.operations.notices import add_error_notes, ignore_policy_warnings
from rulewood_store.references import check_name
from rulewood_store.registry.resolver import StoreModelResolver
from rulewood_store.registry.versions import Version
from rulewood_store.store import Store


@dataclass(frozen=True)
class ImportResult:
    """An imported version."""

    version: Version
    model: Model
    warnings: list[str]
    """The warnings about the file, then those about the policy."""


@dataclass(frozen=True)
class _ImportRequest:
    """The file being imported, and what its reader can use."""

    store: Store
    path: Path
    content: bytes
    """The file's bytes, without a UTF-8 byte order mark."""
    live_model: Model | None
    data: DataSource | None
    read_options: Mapping[str, object]

    @cached_property
    def text(self) -> str:
        """The decoded file."""
        with wrap_read_errors(self.path):
            return TextFile(self.path, None).read()

    @cached_property
    def resolve_model(self) -> StoreModelResolver:
        """The function that pins a MODEL statement to a stored version."""
        return self.store.create_model_resolver(self.live_model)

    def has_signature(self, first_byte: bytes, *suffixes: str) -> bool:
        """Return whether the file starts with `first_byte` or, if not JSON or XML, has one of `suffixes`."""
        actual_byte = self.content[:1000].lstrip()[:1]
        return (
            actual_byte == first_byte if actual_byte in (b"{", b"<") else self.path.suffix.lower() in suffixes
        )


@dataclass(frozen=True)
class _ImportFormat:
    """A file format that can be imported."""

    name: str
    """The format's name in messages."""
    matches: Callable[[_ImportRequest], bool]
    read: Callable[[_ImportRequest], tuple[Model, list[str]]]
    """Returns the model and the warnings about the file."""
    accepts_data: bool = False
    inherits: bool = True
    """Whether the model inherits from the live version, which changes its digest."""


def import_version(
    store: Store,
    file: str | os.PathLike[str],
    *,
    name: str,
    data: DataSource | None = None,
    promote: bool = False,
    force: bool = False,
    reason: str = "",
    **options: object,
) -> ImportResult:
    """Read a model from a file and store it as the next version of `name`.

    Rule text and PMML inherit the live version's policy and protected columns, and a flow or DMN inherits
    only the protected columns. Model JSON inherits nothing.

    Args:
        store: The model store.
        file: A flow, rule text, model JSON, PMML or DMN. The content, or else the suffix, gives the format.
        name: The model name.
        data: For rule text, labeled rows from which to compute the rule statistics.
        promote: Whether to make the version live. A model's first version always is.
        force: Whether to promote despite a breaking change to the inputs or outputs.
        reason: The reason for the promotion, for the alias history.
        **options: The options for reading `data`.

    Returns:
        The stored version and its model.

    Raises:
        DataError: If the file is unreadable or too large.
        ModelError: If the model is invalid, or uses a column that the live version protects.
        RuleTextError: If a flow or rule text is invalid, or names an unknown model.
        IncompatibleError: If the promotion needs `force`. The version is still stored.
    """
    check_name(name)
    validate_option_names(options, [ReadOptions])
    path = Path(file)
    with wrap_read_errors(path):
        if path.stat().st_size > MAX_DOCUMENT_BYTES:
            raise DataError(f"{path} is larger than the limit of {MAX_DOCUMENT_BYTES:,} bytes.")
        content = path.read_bytes().removeprefix(BOM_UTF8)
    live_model = store.load_predecessor(name)
    request = _ImportRequest(store, path, content, live_model, data, options)
    file_format = next(candidate for candidate in _FORMATS if candidate.matches(request))
    if data is not None and not file_format.accepts_data:
        raise OptionError(f"`data` applies only to rule text, but {path} is {file_format.name}.")
    with ignore_policy_warnings():
        model, warnings = file_format.read(request)
        if file_format.inherits and live_model:
            model = resolve_policy(model, live_model, PolicyOptions())
    warnings = [*warnings, *request.resolve_model.warnings, *lint_policy(model.policy, model)]
    if model.is_flow and (names := list_used_protected_names(model)):
        warnings.append(f"One of the flow's models uses {format_list(names)}, which another protects.")
    with add_error_notes(warnings):
        version = store.publish(name, model, promote=promote, force=force, reason=reason, inherit=False)
    return ImportResult(version, model, warnings)


def _read_document(request: _ImportRequest) -> tuple[Model, list[str]]:
    """Read model JSON."""
    model = from_document(request.content)
    return model, _check_protected_columns(model, request.live_model)


def _read_pmml(request: _ImportRequest) -> tuple[Model, list[str]]:
    """Read PMML."""
    from rulewood.exchange.pmml import from_pmml  # Slow to import.

    return from_pmml(request.content), []


def _is_dmn(request: _ImportRequest) -> bool:
    """Return whether the file is XML, in UTF-8 or UTF-16, whose root is <definitions>, or is named as DMN."""
    head = request.content[:65_536].replace(b"\0", b"").lstrip(b"\xff\xfe \t\r\n")
    if not head.startswith(b"<"):
        return request.has_signature(b"<", ".dmn")
    tags = re.finditer(rb"<!--.*?(?:-->|\Z)|<(?:[\w.-]++:)?(\w++)", head, re.DOTALL)
    root_tag = next((tag[1] for tag in tags if tag[1]), None)
    return root_tag == b"definitions" or (root_tag != b"PMML" and request.path.suffix.lower() == ".dmn")


def _read_dmn(request: _ImportRequest) -> tuple[Model, list[str]]:
    """Read DMN."""
    from rulewood.exchange.dmn.reader import read_dmn  # Slow to import.

    return read_dmn(request.content)


def _read_flow(request: _ImportRequest) -> tuple[Model, list[str]]:
    """Read a flow's text."""
    text = request.resolve_model.extract_pin_comments(request.text)
    return from_flow(normalize_text_literals(text), request.resolve_model), []


def _read_rules(request: _ImportRequest) -> tuple[Model, list[str]]:
    """Read rule text. Its parent is found by digest, because names and numbers differ between stores."""
    return from_rules(
        request.text,
        request.data,
        lambda parent: request.store.load_by_digest(parent.digest),
        request.live_model,
        request.resolve_model,
        **request.read_options,
    )


def _read_xlsx(request: _ImportRequest) -> tuple[Model, list[str]]:
    """Read a workbook of decision tables."""
    from rulewood.exchange.xlsx import from_xlsx

    return from_xlsx(
        request.path,
        request.data,
        lambda parent: request.store.load_by_digest(parent.digest),
        request.live_model,
        request.resolve_model,
        **request.read_options,
    )


def _check_protected_columns(model: Model, live_model: Model | None) -> list[str]:
    """Return a warning if only `live_model` protects a column. Raise ModelError if `model` uses one."""
    merged_model = resolve_policy(model, live_model, PolicyOptions(no_policy=True))
    protected_names = {feature.name for feature in model.schema.protected}
    if names := sorted({feature.name for feature in merged_model.schema.protected} - protected_names):
        return [f"The live version protects {format_list(names)}, and this version does not."]
    return []


_FORMATS = (
    _ImportFormat("xlsx", lambda request: request.content.startswith(b"PK\x03\x04"), _read_xlsx, True),
    _ImportFormat(
        "JSON", lambda request: request.has_signature(b"{", ".json"), _read_document, inherits=False
    ),
    _ImportFormat("DMN", _is_dmn, _read_dmn),
    _ImportFormat("PMML", lambda request: request.has_signature(b"<", ".pmml", ".xml"), _read_pmml),
    _ImportFormat("a flow", lambda request: is_flow_text(request.text), _read_flow),
    _ImportFormat("rule text", lambda _: True, _read_rules, accepts_data=True),
)
"""The first format that matches a file reads it. A binary format must precede those that decode the text."""
