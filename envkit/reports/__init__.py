"""From a tree of logs to a paper's table and figures. `import envkit` does not load this package."""

from envkit.reports.building import make_report
from envkit.reports.report import Report

__all__ = ["Report", "make_report"]
