"""`envkit plot`: learning curves from Monitor logs."""

import argparse

from envkit.logs.plotting import BANDS, GROUPINGS, X_AXES, output_format, plot_results, save_figure


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="DIR", help="a folder of logs, a folder of such folders, or one log")
    add("-o", "--output", default="curves.png", metavar="F", help="a .png, .svg or .pdf file (default: %(default)s)")
    add("-x", "--x", choices=X_AXES, default="steps", help="the horizontal axis (default: %(default)s)")
    add("--window", type=int, metavar="N", help="episodes in the moving average (default: by run length, at most 100)")
    add("--group", choices=GROUPINGS, default="seeds", help="which runs to average: path means those under one DIR")
    add("--layout", metavar="P", help="where runs are in DIR, such as {method}/{task}/{seed} (default: worked out)")
    add("--band", choices=BANDS, default="std", help="what the band around a mean shows (default: %(default)s)")
    add("--labels", nargs="+", metavar="LABEL", help="a name for each curve")
    add("--title", help="the figure's title (default: each panel shows its env's id)")


def run(args: argparse.Namespace) -> None:
    output_format(args.output)
    options = {name: getattr(args, name) for name in ("x", "window", "group", "band", "labels", "title", "layout")}
    save_figure(plot_results(args.paths, **options), args.output)
    print(f"Wrote {args.output}")
