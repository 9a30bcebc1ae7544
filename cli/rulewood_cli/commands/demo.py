"""The demo command."""

from http.client import HTTPConnection
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from rulewood.exchange.flow_file import from_flow
from rulewood.synthetic import loan_applications
from rulewood.training.pipeline import train
from rulewood_cli.output.rules import print_rules
from rulewood_cli.output.terminal import format_number, print_message, print_table
from rulewood_service import Client, Server
from rulewood_store import Store
from rulewood_store.operations import list_version_rules

_ROW_COUNT = 20_000
_OPTIONS_BY_ALGORITHM: dict[str, dict[str, Any]] = {"tree": {"max_rules": 8}, "bayes": {}, "mbr": {}}
_PRINTED_METRICS = ("rulewood_calls_total", "rulewood_predictions_total", "rulewood_decisions_total")
_STRATEGY = """FLOW
FIELD income number WITH min = 0
LET burden = amount / income

MODEL thin = {bayes} WHEN years_employed < 2
MODEL thick = {tree} WHEN years_employed >= 2
LET pd = coalesce(thin.p_yes, thick.p_yes)

TABLE price unique
| pd           | burden || grade | apr   |
| < 0.15       | < 0.3  || "A"   | 0.079 |
| < 0.15       | >= 0.3 || "B"   | 0.099 |
| [0.15..0.35) | -      || "C"   | 0.149 |
| >= 0.35      | -      || "D"   | null  |

IF burden > 1 THEN decline REASON K01 "The amount is too high for income"
IF price.grade = D THEN decline
ELSE approve WITH limit = min(50000, floor(0.6 * income)), apr = price.apr
"""
_APPLICANT = {
    "age": 35,
    "income": 52_000,
    "amount": 9_000,
    "years_employed": 6,
    "late_payments": 0,
    "housing": "own",
    "purpose": "car",
}
_APPLICANT_CHANGES: tuple[dict[str, int | None], ...] = (
    {},
    {"years_employed": 1, "amount": 20_000},
    {"late_payments": 4},
    {"amount": 60_000},
    {"income": None},
)


def run_command(
    store_url: Annotated[
        str | None,
        typer.Option(
            "--store", metavar="URL", help="Save the models in this store instead of a temporary one."
        ),
    ] = None,
) -> None:
    with TemporaryDirectory() as directory, Store(store_url or f"sqlite:///{directory}/demo.db") as store:
        references = _train_models(store)
        print_message("\n3. A lending strategy over two of those models\n", "bold")
        strategy = _STRATEGY.format(**dict(zip(_OPTIONS_BY_ALGORITHM, references, strict=True)))
        print_message(strategy)
        flow_version = store.publish("demo-strategy", from_flow(strategy, store.create_model_resolver()))
        with Server(store, port=0, http_port=0) as server, Client(server.address) as client:
            print_message(f"4. Scoring three new applicants over gRPC at {server.address}\n", "bold")
            _score_applicants(client, references)
            print_message(f"\n5. Deciding applications with {flow_version}\n", "bold")
            _decide_applications(client, str(flow_version))
            print_message(f"\n6. Some of the metrics at http://{server.http_address}/metrics\n", "bold")
            _print_metrics(server.http_address)
    print_message("\nNext, with a table of your own: rulewood train loans.csv --target default --name credit")


def _train_models(store: Store) -> list[str]:
    """Train and store a model of each demo algorithm, print the tree's rules, and return the references."""
    print_message(
        f"1. Training on {_ROW_COUNT:,} synthetic loan applications, into {store.location}\n", "bold"
    )
    loans = loan_applications(_ROW_COUNT, seed=0)
    versions = [
        store.publish(f"demo-{algorithm}", train(loans, "default", algorithm, positive="yes", **options))
        for algorithm, options in _OPTIONS_BY_ALGORITHM.items()
    ]
    print_table(
        ["Model", "Size", "Held-out AUC"],
        [
            (str(version), version.size, format_number(version.provenance.evaluation["auc"], ".3f"))
            for version in versions
        ],
    )
    print_message("\n2. The tree's rules, read back from SQL\n", "bold")
    print_rules(list_version_rules(store, str(versions[0])).rules)
    return list(map(str, versions))


def _score_applicants(client: Client, references: list[str]) -> None:
    """Score three synthetic applicants with each model over gRPC, and print the predictions."""
    rows = []
    for applicant in loan_applications(3, seed=7).to_dicts():
        label = f"income {applicant['income']}, {applicant['late_payments']} late, {applicant['housing']}"
        for reference in references:
            response = client.predict(reference, applicant)
            rule_ids = ", ".join(str(rule.id) for rule in response.rules)
            probability = f"{response.probabilities['yes']:.3f}"
            rows.append((label, reference, str(response.prediction), probability, rule_ids))
            label = ""
    print_table(["Applicant", "Model", "Default", "P(yes)", "Rule"], rows)


def _decide_applications(client: Client, reference: str) -> None:
    """Decide variations of one synthetic application over gRPC, and print the terms or the first reason."""
    rows = []
    for changes in _APPLICANT_CHANGES:
        response = client.predict(reference, _APPLICANT | changes)
        outputs = response.outputs
        detail = (
            response.reasons[0].text
            if response.reasons
            else f"limit {outputs['limit']:,.0f} at {outputs['apr']:.1%}"
        )
        label = ", ".join(
            f"{name} {'missing' if value is None else value}" for name, value in changes.items()
        )
        rows.append((label or "a typical applicant", str(response.decision), detail))
    print_table(["Application", "Decision", "Terms or first reason"], rows)


def _print_metrics(address: str) -> None:
    """Fetch the server's Prometheus metrics, and print the non-zero samples of `_PRINTED_METRICS`."""
    connection = HTTPConnection(address, timeout=10)
    connection.request("GET", "/metrics")
    for line in connection.getresponse().read().decode().splitlines():
        if line.startswith(_PRINTED_METRICS) and not line.endswith(" 0.0"):
            print_message(line)
    connection.close()
