"""From a tree of logs to a paper's table and figures. `import envkit` does not load this package."""

from envkit.reports.report import Report, make_report

__all__ = ["Report", "make_report"]
