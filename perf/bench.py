"""Compares fedmq with Flower, NVIDIA FLARE and plain TCP, and verifies every result."""

import argparse
import sys

from perf import chart, report
from perf.cases import CASES
from perf.harness import enter_network_namespace
from perf.session import OUTPUT_DIRECTORY, SYSTEMS, Session


def parse_arguments() -> argparse.Namespace:
    case_help = "".join(f"  {name:21}{run_case.__doc__}\n" for name, run_case in CASES.items())
    parser = argparse.ArgumentParser(
        prog="./dev bench",
        description=__doc__,
        epilog=f"cases:\n{case_help}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all")
    parser.add_argument(
        "-s",
        "--systems",
        type=lambda text: text.split(","),
        default=list(SYSTEMS),
        metavar="A,B",
        help=f"the systems to run; default: {','.join(SYSTEMS)}",
    )
    arguments = parser.parse_args()
    for requested, valid in (arguments.cases, CASES), (arguments.systems, SYSTEMS):
        for name in set(requested) - set(valid):
            parser.error(f"unknown name {name!r}: expected one of {', '.join(valid)}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    enter_network_namespace()
    session = Session(arguments.systems)
    for name in arguments.cases or CASES:
        CASES[name](session)

    formatters = {"md": report.format_markdown, "json": report.format_json, "svg": chart.format_svg}
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for extension, format_results in formatters.items():
        path = OUTPUT_DIRECTORY / f"results.{extension}"
        path.write_text(format_results(session), encoding="utf-8")
    print(report.format_markdown(session))
    print(f"wrote {OUTPUT_DIRECTORY}/results.{{{','.join(formatters)}}}", file=sys.stderr)
    for failure in session.failures:
        print(f"failed: {failure}", file=sys.stderr)
    return 1 if session.failures else 0


if __name__ == "__main__":
    sys.exit(main())
