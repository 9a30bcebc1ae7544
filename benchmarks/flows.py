"""A decision flow against ZEN, in process, and a served flow over two models against a single model."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import harmonic_mean, median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks.harness import (
    check_result,
    measure_latency,
    measure_min_seconds,
    run_in_peer_env,
    run_in_rulewood_env,
    scale_count,
)
from benchmarks.measurements import Comparison, compare_with_fastest
from benchmarks.servers import Endpoint, start_rulewood_server
from benchmarks.synthetic import FEATURE_NAMES, SyntheticDataset, get_datasets

ROUND_COUNT = 3
_RECORD_COUNT, _SERVED_RECORD_COUNT = 2_000, 8
_DTI_BANDS = "< 0.1", "[0.1..0.2)", "[0.2..0.3)", "[0.3..0.36)", "[0.36..0.43]", "> 0.43"
_LTV_BANDS = "< 0.6", "[0.6..0.8)", "[0.8..0.9)", ">= 0.9"
_TABLE_ROWS = [
    (dti, ltv, f'"G{index + 1}"', f"{0.05 + 0.005 * index:.3f}")
    for index, (dti, ltv) in enumerate(product(_DTI_BANDS, _LTV_BANDS))
]

_Outcome = tuple[str, str | None, float | None, list[str]]
"""The decision, the grade, the rate and the reason codes."""


def run_benchmark() -> Iterator[Comparison]:
    """Yield the single-record latency, the frame throughput and the served throughput."""
    row_count = scale_count(300_000)
    outcomes, latency, throughput = run_in_rulewood_env(measure_rulewood, row_count)
    peer_outcomes, peer_latency = run_in_peer_env(measure_zen)
    check_result(outcomes == peer_outcomes, "both engines give the same decisions, prices and reasons")
    check_result(len({grade for _, grade, _, _ in outcomes}) > 15, "the records reach most table rows")
    yield compare_with_fastest("Flow latency, one record", latency, {"ZEN": peer_latency}, "µs", 15)
    label = f"Flow throughput, a frame of {row_count:,} rows"
    yield compare_with_fastest(label, throughput, {"ZEN": 1e6 / peer_latency}, "rows/s", 500)
    yield measure_serving()


def generate_applications(row_count: int) -> dict[str, np.ndarray]:
    """Generate the columns of synthetic applications, of which about a third are declined."""
    rng = np.random.default_rng(0)
    income, value = rng.lognormal(8.3, 0.4, row_count).round(2), rng.lognormal(12, 0.4, row_count).round(-2)
    debt, loan = (
        (income * rng.uniform(0, 0.55, row_count)).round(2),
        (value * rng.uniform(0.3, 1.05, row_count)).round(),
    )
    return {"income": income, "debt": debt, "loan": loan, "home_value": value}


def _generate_records() -> list[dict[str, float]]:
    columns = generate_applications(_RECORD_COUNT)
    return [dict(zip(columns, row, strict=True)) for row in np.column_stack(list(columns.values())).tolist()]


def format_flow(model_statements: str = "", model_rule: str = "") -> str:
    """Return the flow of two ratios, a 24-row table and two knock-out rules, with any extra statements."""
    table = "\n".join("| {} | {} || {} | {} |".format(*row) for row in _TABLE_ROWS)
    return f"""FLOW
FIELD income number
FIELD debt number
FIELD loan number
FIELD home_value number
LET dti = debt / income
LET ltv = loan / home_value
{model_statements}
TABLE price unique
| dti | ltv || grade | apr |
{table}
IF dti > 0.43 THEN decline REASON K01 "Debt is too high for income"
IF ltv > 0.95 THEN decline REASON K02 "The loan is too large for the home"
{model_rule}
ELSE approve WITH grade = price.grade, apr = price.apr
"""


def measure_rulewood(row_count: int) -> tuple[list[_Outcome], float, float]:
    """Return Rulewood's outcome for each record, its microseconds per record, and its rows per second."""
    import polars as pl

    import rulewood

    flow, records = rulewood.from_flow(format_flow()), _generate_records()
    outcomes = [
        (
            str(answer.decision),
            answer.outputs.get("grade"),
            answer.outputs.get("apr"),
            [item.code for item in answer.reasons],
        )
        for answer in map(flow.predict_one, records)
    ]
    rows = (
        flow.predict(pl.DataFrame(records)).select("decision", "grade", "apr", "reason_1", "reason_2").rows()
    )
    check_result(
        [(*row[:3], list(filter(None, row[3:]))) for row in rows] == outcomes, "a frame matches its records"
    )
    seconds = measure_min_seconds(partial(flow.predict, pl.DataFrame(generate_applications(row_count))))
    return outcomes, measure_latency(flow.predict_one, records), row_count / seconds


def measure_zen() -> tuple[list[_Outcome], float]:
    """Return ZEN's outcome for each record, and its microseconds per record, with the graph loaded once."""
    import zen

    decision, records = zen.ZenEngine().create_decision(json.dumps(_build_zen_graph())), _generate_records()
    results = [decision.evaluate(record)["result"] for record in records]
    outcomes = [(item["decision"], item.get("grade"), item.get("apr"), item["reasons"]) for item in results]
    return outcomes, measure_latency(decision.evaluate, records)


def _build_zen_graph() -> dict[str, Any]:
    """Build the same flow in ZEN's JSON Decision Model, with the fewest nodes and a first-hit table."""

    def build_expression_node(**expressions: str) -> dict[str, Any]:
        items = [{"id": key, "key": key, "value": value} for key, value in expressions.items()]
        return {"type": "expressionNode", "content": {"expressions": items}}

    table = {
        "hitPolicy": "first",
        "passThrough": True,
        "inputs": [{"id": name, "name": name, "field": name} for name in ("dti", "ltv")],
        "outputs": [{"id": name, "name": name, "field": name} for name in ("grade", "apr")],
        "rules": [
            {"_id": str(index), **dict(zip(("dti", "ltv", "grade", "apr"), row, strict=True))}
            for index, row in enumerate(_TABLE_ROWS)
        ],
    }
    nodes = [
        {"type": "inputNode"},
        build_expression_node(dti="debt / income", ltv="loan / home_value"),
        {"type": "decisionTableNode", "content": table},
        build_expression_node(
            decision='dti > 0.43 or ltv > 0.95 ? "decline" : "approve"',
            reasons='dti > 0.43 ? (ltv > 0.95 ? ["K01", "K02"] : ["K01"]) : (ltv > 0.95 ? ["K02"] : [])',
            grade='$.decision == "approve" ? grade : null',
            apr='$.decision == "approve" ? apr : null',
        ),
        {"type": "outputNode"},
    ]
    return {
        "nodes": [{"id": str(index), "name": str(index), **node} for index, node in enumerate(nodes)],
        "edges": [
            {"id": f"edge{index}", "sourceId": str(index), "targetId": str(index + 1)}
            for index in range(len(nodes) - 1)
        ],
    }


def measure_serving() -> Comparison:
    """Compare the calls per second of the flow over two models, both of which run, with one model's."""
    training_set, _ = get_datasets(100_000)
    test_set = training_set.get_test_set().head(200)
    with (
        TemporaryDirectory() as directory,
        start_rulewood_server(Path(directory), training_set, test_set) as (server, _),
    ):
        endpoint_groups = _create_endpoints(Path(directory), server, test_set)
        rounds = [
            [
                harmonic_mean([endpoint.run_load_test(scale_count(2_000), 32)[0] for endpoint in endpoints])
                for endpoints in endpoint_groups
            ]
            for _ in range(3)
        ]
    flow_rate, model_rate = map(median, zip(*rounds, strict=True))
    label = "Served flow over two models, concurrency 32"
    return Comparison(label, flow_rate, model_rate, "one model", "requests/s", 0.5, True)


def _create_endpoints(directory: Path, server: Endpoint, test_set: SyntheticDataset) -> list[list[Endpoint]]:
    """Store the flow, check its served answers, and return an endpoint per record for it and for `model0`."""
    from rulewood_service.client import calls
    from rulewood_store import Store
    from rulewood_store.operations import import_version

    statements = "MODEL first = model0@1\nMODEL second = model1@1\nLET pd = (first.p_1 + second.p_1) / 2"
    (path := directory / "strategy.flow").write_text(format_flow(statements, "IF pd >= 0.5 THEN decline"))
    with Store(f"sqlite:///{directory}/store.db") as store:
        flow = import_version(store, path, name="strategy").model
    features = [
        {name: record[name] for name in FEATURE_NAMES}
        for record in test_set.to_records()[:_SERVED_RECORD_COUNT]
    ]
    records = [
        record | application for record, application in zip(features, _generate_records(), strict=False)
    ]
    flow_calls = [calls.build_predict_call("strategy", record, {}) for record in records]
    responses = server.send_requests([call.request for call in flow_calls])
    actual = [flow_calls[0].parse_response(response).decided_by for response in responses]
    check_result(
        actual == [flow.predict_one(record).decided_by for record in records], "served answers match"
    )
    model_calls = [calls.build_predict_call("model0", record, {}) for record in features]
    return [[replace(server, request=call.request) for call in group] for group in (flow_calls, model_calls)]
