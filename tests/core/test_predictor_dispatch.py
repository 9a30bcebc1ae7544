"""Callers use the methods and capabilities of a predictor, and never test its class."""

import ast
from pathlib import Path

import pytest

import rulewood
from rulewood.core.predictor import Predictor
from rulewood.errors import ModelError
from rulewood.synthetic import loan_applications

ROOT = Path(__file__).parents[2]
SOURCE_DIRECTORIES = ("rulewood", "model_store", "service", "cli")


def list_referenced_names(node):
    return {
        child.id if isinstance(child, ast.Name) else child.attr
        for child in ast.walk(node)
        if isinstance(child, ast.Name | ast.Attribute)
    }


def find_subclass_names(nodes, base_name):
    base_names = {
        node.name: set().union(*map(list_referenced_names, node.bases))
        for node in nodes
        if isinstance(node, ast.ClassDef)
    }
    subclass_names = set()
    while (
        new_names := {name for name, bases in base_names.items() if bases & {base_name, *subclass_names}}
        - subclass_names
    ):
        subclass_names |= new_names
    return subclass_names


def list_tested_class_names(node):
    if isinstance(node, ast.MatchClass):
        return list_referenced_names(node.cls)
    if (
        isinstance(node, ast.Call)
        and isinstance(node.func, ast.Name)
        and node.func.id in ("isinstance", "issubclass")
    ):
        return list_referenced_names(node.args[1])
    return set()


def test_source_has_no_type_test_on_a_predictor_class():
    nodes_by_path = {
        path.relative_to(ROOT): list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        for directory in SOURCE_DIRECTORIES
        for path in (ROOT / directory).rglob("*.py")
    }
    all_nodes = [node for nodes in nodes_by_path.values() for node in nodes]
    predictor_names = find_subclass_names(all_nodes, Predictor.__name__)
    assert {"RuleSet", "NaiveBayes", "Network"} <= predictor_names
    locations = [
        f"{path}:{node.lineno}"
        for path, nodes in nodes_by_path.items()
        for node in nodes
        if list_tested_class_names(node) & predictor_names
    ]
    assert locations == []


def test_require_rule_set_names_the_operation_and_the_algorithm():
    model = rulewood.train(loan_applications(300), "default", "bayes", holdout=0)
    assert model.rule_set is None
    with pytest.raises(ModelError, match="SQL export requires a rule set, but a bayes model has no rules"):
        model.require_rule_set("SQL export")
