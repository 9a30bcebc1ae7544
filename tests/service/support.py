import json
import shutil
import subprocess
import time
from contextlib import closing
from http.client import HTTPConnection

import pytest
from prometheus_client.parser import text_string_to_metric_families

from rulewood.core.schema import Feature, FeatureKind, Schema
from rulewood.model import Model, Provenance
from rulewood.rules.conditions import CategorySet, Interval
from rulewood.rules.rule import Rule
from rulewood.rules.ruleset import HitPolicy, RuleSet
from rulewood_service.runtime.limits import ServerLimits

YOUNG, OWNER = {"age": 20, "home": "own"}, {"age": 35, "home": "own"}


def build_cutoff_model(age):
    """Build a model with three rules.

    Rule 1 (bad) matches an age that is below `age` or missing. From `age` upward, rule 2 (bad) matches
    renters and rule 3 (good) matches all other records.
    """
    home = Feature("home", FeatureKind.CATEGORY, ("own", "rent"))
    schema = Schema(
        (Feature("age"), home, Feature("unused")), Feature("risk", FeatureKind.CATEGORY, ("bad", "good"))
    )
    at_least_cutoff, not_renting = (
        Interval("age", low=age),
        CategorySet("home", ("rent",), negated=True, matches_missing=True),
    )
    rules = (
        Rule(1, (Interval("age", high=age, matches_missing=True),), (0.75, 0.25), counts=(3, 1)),
        Rule(2, (at_least_cutoff, CategorySet("home", ("rent",))), (0.6, 0.4), counts=(3, 2)),
        Rule(3, (at_least_cutoff, not_renting), (0.125, 0.875), counts=(1, 7)),
    )
    return Model(schema, RuleSet(HitPolicy.UNIQUE, rules, (7, 10)), Provenance("tree"))


def with_limits(**limits):
    """Return a marker that sets the `ServerLimits` of the `server` fixture."""
    return pytest.mark.parametrize("server", [ServerLimits(**limits)], indirect=True, ids=["limited"])


def wait_until(predicate, timeout_seconds=10):
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        assert time.monotonic() < deadline, f"`predicate` was still false after {timeout_seconds} s"
        time.sleep(0.02)


def fetch_http(address, path):
    with closing(HTTPConnection(address, timeout=10)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def get_metric_values(server, name, **labels):
    """Return the values of the samples of `rulewood_<name>` whose labels include `labels`."""
    families = text_string_to_metric_families(fetch_http(server.http_address, "/metrics")[1])
    return [
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == f"rulewood_{name}" and labels.items() <= sample.labels.items()
    ]


def require_tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def run_grpcurl(server, method, request=None):
    data_flags = [] if request is None else ["-d", json.dumps(request)]
    command = [require_tool("grpcurl"), "-plaintext", *data_flags, server.address, method]
    return subprocess.run(command, capture_output=True, text=True, timeout=30)
