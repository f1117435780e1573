"""Compare stored runs: a table, CSV, the scaling plot, or an HTML page with every reply."""

import argparse

from hf_tts.cli.imports import import_object
lazy from hf_tts.evaluation import Report, grade, regrade
lazy from hf_tts.evaluation.storage import check_export_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="DIRECTORY")
    parser.add_argument("--regrade", action="store_true", help="grade the stored replies again, and store the verdicts")
    parser.add_argument("--grader", metavar="MODULE:FUNCTION", help="for --regrade (default: the built-in grader)")
    parser.add_argument("--by", metavar="COLUMN", help="break the table down by a column of the task, such as level")
    parser.add_argument("--csv", metavar="FILE", help="the table, with every column")
    parser.add_argument("--plot", metavar="FILE", help="PNG, SVG or PDF")
    parser.add_argument(
        "--x",
        action="append",
        metavar="COLUMN",
        help="a panel's x axis. Repeat it for several (default: thinking_tokens, generated_tokens and seconds)",
    )
    parser.add_argument("--y", metavar="COLUMN", help="the y axis, such as gain or pass_at_k (default: accuracy)")
    parser.add_argument("--html", metavar="FILE", help="one self-contained page, with search and filters")


def main(args: argparse.Namespace) -> None:
    for path in filter(None, (args.csv, args.plot, args.html)):
        check_export_path(path)
    if args.grader is not None and not args.regrade:
        raise ValueError("`grader` replaces the stored verdicts, so it needs `regrade`")
    if (args.x or args.y) and not args.plot:
        raise ValueError("`x` and `y` are the axes of the plot, so they need `plot`")
    if args.regrade:
        grader = grade if args.grader is None else import_object("grader", args.grader)
        for directory in args.runs:
            regrade(directory, grader)
    report = Report.load(*args.runs)
    print(report.text(args.by))
    if args.csv:
        report.to_csv(args.csv, args.by)
    if args.plot:
        report.plot(args.x, args.y or "accuracy").savefig(args.plot)
    if args.html:
        report.to_html(args.html, args.by)
