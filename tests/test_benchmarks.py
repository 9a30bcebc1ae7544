"""The benchmarks are too slow to run here. These tests cover their imports, aggregation and tables."""

from benchmarks.__main__ import discover_topics
from benchmarks.markdown import format_page_tables, format_terminal_tables
from benchmarks.measurements import GridCell, compare_with_fastest, compare_with_limit, select_median_rounds
from benchmarks.publish import PAGE_PATH, TOPIC_BLOCK_PATTERN

MEASUREMENTS = [
    compare_with_limit("Startup", 2, 3, "s"),
    compare_with_fastest("Startup", 2, {"A": 3, "B": 8}, "s", 4),
    compare_with_fastest("Throughput", 100, {"A": 400}, "rows/s", 2),
    compare_with_limit("Peak memory", 500, 400, "MB"),
    GridCell("Growth", "tree", "Time", 15, 12),
]


def test_page_includes_every_topic():
    blocks = TOPIC_BLOCK_PATTERN.finditer(PAGE_PATH.read_text("utf-8"))
    page_topics = [topic for block in blocks for topic in block[2].split()]
    assert sorted(page_topics) == sorted(discover_topics())


def test_each_measurement_is_selected_from_its_median_round():
    def create_round(value, peer_value, cell_value):
        comparison = compare_with_fastest("label", value, {"peer": peer_value}, "s", 2)
        return [comparison, GridCell("grid", "row", "column", cell_value)]

    first, second, third = create_round(1, 9, 5), create_round(4, 12, 1), create_round(2, 2, 7)
    assert select_median_rounds([first, second, third]) == [second[0], first[1]]


def test_page_tables_mark_losses_and_omit_targets():
    assert format_page_tables(MEASUREMENTS).splitlines() == [
        "| Benchmark | Unit | Rulewood | Peer | Ratio |",
        "| --- | --- | --: | --- | --: |",
        "| Startup | s | 2.00 | 3.00, A | 1.50× |",
        "| Throughput | rows/s | 100 | 400, A | **0.25×** |",
        "",
        "| Benchmark | Unit | Rulewood |",
        "| --- | --- | --: |",
        "| Peak memory | MB | 500 |",
        "",
        "| Growth | Time |",
        "| --- | --: |",
        "| tree | 15.0 |",
    ]


def test_terminal_tables_mark_missed_targets():
    lines = format_terminal_tables(MEASUREMENTS).splitlines()
    assert "| Startup | s | 2.00 | 3.00 (limit) | 1.50× | 1× |  |" in lines
    assert "| Startup | s | 2.00 | 3.00, A | **1.50×, missed** | 4× | B 8.00 |" in lines
    assert "| tree | **15.0, missed** |" in lines
