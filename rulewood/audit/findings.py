"""The result types of `check`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import islice
from typing import Any

from rulewood.rules.analysis.region_search import BudgetExceededError

MAX_FINDINGS = 100


class CheckStatus(StrEnum):
    """The outcome of a check. UNDECIDED means that it could be neither proved nor refuted."""

    PASSED = "passed"
    WARNING = "warning"
    FAILED = "failed"
    UNDECIDED = "undecided"
    NOT_CHECKED = "not checked"


@dataclass(frozen=True)
class Finding:
    """One problem that a check found, with the rules involved."""

    message: str
    rule_ids: tuple[int, ...] = ()
    witnesses: tuple[Mapping[str, Any], ...] = ()
    """Example records that demonstrate the problem."""


@dataclass(frozen=True)
class CheckResult:
    """The status and findings of one check."""

    name: str
    status: CheckStatus
    findings: list[Finding] = field(default_factory=list)
    note: str = ""

    @classmethod
    def from_findings(
        cls, name: str, search: Iterable[Finding], failure_status: CheckStatus = CheckStatus.FAILED
    ) -> "CheckResult":
        """Collect up to `MAX_FINDINGS` findings from `search`.

        The status is `failure_status` if there are any. Otherwise it is PASSED, or UNDECIDED if the search
        exceeded its budget.
        """
        findings: list[Finding] = []
        try:
            for finding in islice(search, MAX_FINDINGS):
                findings.append(finding)  # noqa: PERF402  Keep partial results if the budget is exceeded.
        except BudgetExceededError:
            return cls(
                name,
                failure_status if findings else CheckStatus.UNDECIDED,
                findings,
                "The search exceeded `budget`.",
            )
        note = f"The search stopped at {MAX_FINDINGS}." if len(findings) == MAX_FINDINGS else ""
        return cls(name, failure_status if findings else CheckStatus.PASSED, findings, note)
