"""`make figures`: writes each topic's last results into docs/benchmarks.md and draws its chart."""

import re

from benchmarks.harness import REPOSITORY_ROOT
from benchmarks.markdown import format_page_tables, format_table
from benchmarks.measurements import RESULTS_DIRECTORY, load_results

PAGE_PATH = REPOSITORY_ROOT / "docs" / "benchmarks.md"
TOPIC_BLOCK_PATTERN = re.compile(r"(<!-- topics: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)
_ENVIRONMENT_BLOCK_PATTERN = re.compile(r"(<!-- environment -->\n).*?(<!-- end -->)", re.DOTALL)
_SPEED_ROW_PATTERN = re.compile(
    r"^\| ([^|]+) \| (?:[mµ]?s|[^|]+/s) \|[^|]+\|[^|]+\| \**([\d.,]+)×", re.MULTILINE
)


def publish_results() -> None:
    """Replace each of the page's tables whose topics all have saved results, and redraw the chart."""
    page = PAGE_PATH.read_text("utf-8")
    topics = [topic for block in TOPIC_BLOCK_PATTERN.finditer(page) for topic in block[2].split()]
    results = {
        topic: load_results(topic) for topic in topics if (RESULTS_DIRECTORY / f"{topic}.json").exists()
    }
    if len(environments := {tuple(environment.items()) for _, environment in results.values()}) != 1:
        raise SystemExit(
            f"The topics {list(results)} must have run with the same hardware and library versions."
        )

    def render_block(block: re.Match[str]) -> str:
        if not results.keys() >= set(block[2].split()):
            return block[0]
        measurements = [row for topic in block[2].split() for row in results[topic][0]]
        return f"{block[1]}{format_page_tables(measurements)}\n{block[3]}"

    environment_table = format_table(["Component", "Details"], "ll", environments.pop())
    page = TOPIC_BLOCK_PATTERN.sub(render_block, page)
    PAGE_PATH.write_text(_ENVIRONMENT_BLOCK_PATTERN.sub(rf"\1{environment_table}\n\2", page), "utf-8")
    draw_chart([(label, float(ratio.replace(",", ""))) for label, ratio in _SPEED_ROW_PATTERN.findall(page)])


def draw_chart(comparisons: list[tuple[str, float]]) -> None:
    """Draw each (label, ratio) as a bar on a log scale, and save the chart next to the page."""
    from matplotlib.figure import Figure

    figure = Figure((10, 1.2 + 0.21 * len(comparisons)), layout="constrained")
    axes = figure.subplots()
    ratios = [ratio for _, ratio in comparisons]
    series = ("Rulewood is faster", "#1b7f5c", True), ("Rulewood is slower", "#b3262e", False)
    for label, color, is_faster in series:
        widths = {row: ratio - 1 for row, ratio in enumerate(ratios) if (ratio >= 1) == is_faster}
        axes.barh(list(widths), list(widths.values()), 0.7, left=1, color=color, label=label)
    for row, ratio in enumerate(ratios):
        axes.annotate(f"{ratio:.2f}×", (1, row), xycoords=axes.get_yaxis_transform(), va="center", size=8)
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set(xscale="log", ylim=(len(ratios) - 0.4, -0.6), xlabel="Speedup over the peer (log scale)")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(ratios)), [label for label, _ in comparisons], size=8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(PAGE_PATH.with_suffix(".png"), dpi=110)


if __name__ == "__main__":
    publish_results()
