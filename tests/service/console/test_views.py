import pytest

import rulewood
from rulewood.exchange.rule_file import from_rules
from rulewood.reports.model_view import ModelView
from rulewood.reports.rule_table import PAGE_SIZE, build_rule_page
from rulewood.reports.tree import MAX_VISIBLE_LEAVES
from rulewood.synthetic import loan_applications

LOANS = loan_applications(600).drop_nulls()


@pytest.fixture(scope="module")
def model_view():
    return ModelView(rulewood.train(LOANS, "default", "cart", prune="none", positive="yes"))


def list_visible_leaves(parent):
    return [node for child in parent.children for node in list_visible_leaves(child)] or [parent]


def test_expanding_all_subtrees_yields_each_rule_with_matching_conditions(model_view):
    pending_paths, leaves = [()], []
    while pending_paths:
        visible_leaves = list_visible_leaves(
            root := model_view.tree.build_visible_subtree(pending_paths.pop())
        )
        assert len(visible_leaves) <= MAX_VISIBLE_LEAVES
        assert sum(sum(node.counts) for node in visible_leaves) == sum(root.counts)
        pending_paths += [node.path for node in visible_leaves if len(node.rules) > 1]
        leaves += [node for node in visible_leaves if len(node.rules) == 1]
    assert sorted(leaf.rules[0].id for leaf in leaves) == [rule.id for rule in model_view.rules]
    assert len(leaves) > MAX_VISIBLE_LEAVES
    policy = "".join(f"IF {' AND '.join(leaf.conditions)} THEN r{leaf.rules[0].id}\n" for leaf in leaves)
    answers = model_view.model.with_policy(policy).predict_many(LOANS.to_dicts(), reasons=False)
    assert [answer.decision for answer in answers] == [f"r{answer.rules[0].id}" for answer in answers]


def test_tree_view_handles_special_codes_and_rules_without_separating_split():
    model = rulewood.train(LOANS, "default", special="late_payments=1", max_rules=12, prune="none", holdout=0)
    assert (
        sum(sum(node.counts) for node in list_visible_leaves(ModelView(model).tree.build_visible_subtree()))
        == LOANS.height
    )
    non_separable_rules = """RULES unique
        IF a < 1 AND b < 1 THEN y = p
        IF (b >= 1 or missing) AND c < 1 THEN y = p
        IF (c >= 1 or missing) AND (a >= 1 or missing) THEN y = p
        IF a < 1 AND (b >= 1 or missing) AND (c >= 1 or missing) THEN y = q
        IF (a >= 1 or missing) AND b < 1 AND c < 1 THEN y = q"""
    visible_leaves = list_visible_leaves(
        ModelView(from_rules(non_separable_rules).model).tree.build_visible_subtree()
    )
    assert [node.conditions for node in visible_leaves][:1] == [("a < 1 AND b < 1",)]
    assert [len(node.rules) for node in visible_leaves] == [1] * 5


def test_rule_table_searches_sorts_and_paginates(model_view):
    rules = model_view.rules
    pages = [
        build_rule_page(rules, "", "-rows", page_number)
        for page_number in range(1, build_rule_page(rules).page_count + 1)
    ]
    assert len(pages[0].rules) == PAGE_SIZE
    expected_counts = sorted((rule.row_count for rule in rules), reverse=True)
    assert [rule.row_count for page in pages for rule in page.rules] == expected_counts
    assert build_rule_page(rules, "", "-rows", 999) == pages[-1]
    assert (
        0
        < build_rule_page(rules, "YES age").match_count
        == sum("age" in rule.text and "yes" in rule.text for rule in rules)
    )
    assert [rule.id for rule in build_rule_page(rules, "#7").rules] == [7]
    assert build_rule_page(rules, "nothing").rules == []


def test_bayes_tables_match_training_counts():
    tables = {
        table.title: table.text_table
        for table in ModelView(rulewood.train(LOANS, "default", "bayes")).bayes_tables
    }
    defaulted = LOANS.filter(default="yes")
    renter_count = defaulted.filter(housing="rent").height
    defaulted_by_housing = {row[0]: row[2] for row in tables["housing"].rows}
    assert defaulted_by_housing["rent"] == f"{renter_count} ({renter_count / defaulted.height:.1%})"
