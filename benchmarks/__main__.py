"""Times trajectory-tools beside its peers, and prints the results as Markdown."""

import argparse
import json
import sys
import time

from benchmarks import cases, harness, report, venvs


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    known = list(cases.GROUPS)
    parser.add_argument("groups", nargs="*", default=known, help=f"some of {known}")
    parser.add_argument("--match", default="", help="only cases with this text in their title")
    parser.add_argument("--rounds", type=int, help="timed rounds of each entry (default: 5)")
    parser.add_argument("--quick", action="store_true", help="a tenth of the data, one round")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(known):
        parser.error(f"there is no group {min(unknown)!r}; choose from {known}")
    shrink, rounds, seconds = (10, 1, 0.1) if options.quick else (1, 5, 0.2)

    runs = []
    for group in options.groups:
        began = time.perf_counter()
        chosen = [case for case in cases.of_group(group, shrink) if options.match in case.title]
        # Memory that one case frees would hide the growth of the next.
        for together in [[case] for case in chosen] if group == "memory" else [chosen]:
            runs += harness.run(together, options.rounds or rounds, seconds)
        print(f"{group} took {time.perf_counter() - began:.0f} s", file=sys.stderr)
    if not runs:
        parser.error(f"no case has {options.match!r} in its title")

    summary = report.summarise(runs)
    (venvs.OUTPUT / "results.json").write_text(json.dumps(summary, indent=2))
    print(report.markdown(summary))
    failures = [
        f"\n{case.title}, {name}: {result.error}"
        for case, results in runs
        for name, result in results.items()
        if result.error
    ]
    sys.stderr.writelines(f"{failure}\n" for failure in failures)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
