"""Read the logs that SWE-bench's own harness left, and compare our command and results with its.

python benchmarks/swebench_logs.py ROWS.jsonl logs/run_evaluation

Each instance's folder holds its eval.sh, test_output.txt and report.json. To run the tests, use `rolltap tasks check`.
"""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

from rolltap.harness.tasks.readers.swebench import log_format
from rolltap.harness.tasks.readers.swebench_commands import command_in, command_of
from rolltap.verifiers.suites.reports import LOGS
from rolltap.verifiers.suites.results import checks_of


def compare(row, report, folder):
    """Count what agrees for one instance, and print what does not."""
    theirs = {}
    for group in ("FAIL_TO_PASS", "PASS_TO_PASS"):
        theirs |= dict.fromkeys(report["tests_status"][group]["success"], True)
        theirs |= dict.fromkeys(report["tests_status"][group]["failure"], False)
    theirs.pop("[100%]", None)  # a progress mark, which two rows list as a test

    output = (folder / "test_output.txt").read_text(errors="replace")
    log = output.partition("Start Test Output")[2].partition("End Test Output")[0]
    results = list(LOGS[log_format(row["repo"])](log))
    checks = checks_of(theirs, results, may_xfail=json.loads(row["PASS_TO_PASS"]))
    differing = [check for check in checks if (check.outcome == "passed") != theirs[check.name]]
    for check in differing:
        print(f"{row['instance_id']}: {check.name}: {check.outcome} here, and not for SWE-bench")

    command = command_of(row["repo"], row["version"], row["test_patch"])
    return Counter(
        logs=1,
        same_command=command == command_in((folder / "eval.sh").read_text()),
        same_verdict=all(check.outcome == "passed" for check in checks) == report["resolved"],
        resolved=report["resolved"],
        tests=len(checks),
        same_result=len(checks) - len(differing),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("logs", type=Path)
    arguments = parser.parse_args()
    rows = {row["instance_id"]: row for row in map(json.loads, arguments.rows.read_text().strip().split("\n"))}

    totals = Counter()
    repositories = set()
    for path in sorted(arguments.logs.rglob("report.json")):
        for name, report in json.loads(path.read_text()).items():
            if "tests_status" not in report:
                print(f"{name}: left out, since its tests did not run")
                continue
            totals.update(compare(rows[name], report, path.parent))
            repositories.add(rows[name]["repo"])
    if not totals:
        sys.exit(f"{arguments.logs} holds no report.json with results")
    print(json.dumps({"repositories": len(repositories), **totals}))
    sys.exit(not totals["logs"] == totals["same_command"] == totals["same_verdict"])


if __name__ == "__main__":
    main()
