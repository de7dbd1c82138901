"""The evalplus package's side of evalplus_verdicts.py, which runs this on the peer's Python with no network.

It reads a task's id and its candidate solutions from each line of standard input, and writes their verdicts.
"""

import json
import sys

from evalplus.data import get_human_eval_plus, get_mbpp_plus
from evalplus.eval import PASS, untrusted_check
from evalplus.eval._special_oracle import MBPP_OUTPUT_NOT_NONE_TASKS
from evalplus.gen.util import trusted_exec


class Problem:
    def __init__(self, row: dict) -> None:
        self.row = row
        self.dataset = "mbpp" if row["task_id"].startswith("Mbpp") else "humaneval"
        self.truth = {
            group: trusted_exec(
                row["prompt"] + row["canonical_solution"],
                row[group],
                row["entry_point"],
                record_time=True,
                output_not_none=self.dataset == "mbpp" and row["entry_point"] in MBPP_OUTPUT_NOT_NONE_TASKS,
            )
            for group in ("base_input", "plus_input")
        }

    def passes(self, completion: str, group: str) -> bool:
        expected, seconds = self.truth[group]
        status, _ = untrusted_check(
            self.dataset,
            self.row["prompt"] + completion,
            self.row[group],
            self.row["entry_point"],
            expected=expected,
            atol=self.row["atol"],
            ref_time=seconds,
            fast_check=True,
        )
        return status == PASS

    def verdict(self, completion: str) -> str:
        if not self.passes(completion, "base_input"):
            return "fails"
        return "passes" if self.passes(completion, "plus_input") else "base only"


def main() -> None:
    rows = get_human_eval_plus() | get_mbpp_plus()
    with open(sys.argv[1], "w") as out:
        for line in sys.stdin.readlines():
            task_id, completions = json.loads(line)
            problem = Problem(rows[task_id])
            print(json.dumps([task_id, [problem.verdict(text) for text in completions]]), file=out, flush=True)


if __name__ == "__main__":
    main()
