"""`envkit report`: each method's scores and aggregates, from a tree of Monitor logs."""

import argparse
import json
import sys

from envkit.checks import whole_number
from envkit.logs.plotting import output_format
from envkit.reports.report import FIGURES, FORMATS, make_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="DIR", help="a tree of logs, such as runs/METHOD/GAME/SEED")
    add("--last", type=int, default=100, metavar="N", help="the last episodes in a run's score (default: %(default)s)")
    add("--reference", metavar="F", help="a CSV file with the columns task,low,high: the scores that count as 0 and 1")
    add("--layout", metavar="P", help="where runs are in DIR, such as {method}/{task}/{seed} (default: worked out)")
    add("--json", action="store_true", help="print JSON in place of the tables")
    add("-o", "--output", action="append", metavar="F", help="also write .md, .tex, .csv, .json or a picture")
    add("--figure", choices=FIGURES, default="all", help="what a picture shows (default: %(default)s)")
    add("--seed", type=int, default=0, metavar="N", help="seeds the bootstrap (default: %(default)s)")


def run(args: argparse.Namespace) -> None:
    for path in args.output or ():
        output_format(path, FORMATS)
    last = whole_number("--last", args.last)
    report = make_report(args.paths, last=last, reference=args.reference, seed=args.seed, layout=args.layout)
    _say(json.dumps(report.to_dict(), indent=2) if args.json else str(report))
    for path in args.output or ():
        report.save(path, args.figure)
        if not args.json:
            _say(f"Wrote {path}")


def _say(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # A pipe on Windows cannot take every name.
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
