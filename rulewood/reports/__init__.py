"""Self-contained HTML reports without scripts: templates, a stylesheet and SVG charts."""
