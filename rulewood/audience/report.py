"""The HTML report of an audience."""

from rulewood.audience.summary import AudienceSummary
from rulewood.core.schema import Schema
from rulewood.reports.charts import Chart, ChartAxis, ChartSeries
from rulewood.reports.rendering import render_template


def render_audience_page(summary: AudienceSummary, schema: Schema) -> str:
    """Render the key metrics, segments and expected gains chart as an HTML page."""
    gains = Chart(
        "Gains",
        "What the model expects, not what was measured.",
        ChartAxis("Customers, likeliest first"),
        ChartAxis("Share of responses"),
        [
            ChartSeries("Expected", summary.gains),
            ChartSeries("This audience", [summary.cutoff_point], "marked"),
        ],
        has_diagonal=True,
    )
    return render_template("audience.html", audience=summary, schema=schema, gains=gains)
