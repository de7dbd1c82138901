"""How often `expected_answer` agrees with the labels of GSM8K's published model solutions, beside two baselines.

    python benchmarks/answers.py example_model_solutions.jsonl

The file is in github.com/openai/grade-school-math, under grade_school_math/data/. Each question has four solutions,
each labelled right or wrong by its authors. Every checker gets the whole solution, and the reference's final number.
The exit status is 1 if rolltap agrees on less than 99.5%, or pays for a wrong solution.
"""

import argparse
import asyncio
import json
import re
import sys
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import math_verify  # type: ignore[import-untyped]

from rolltap.harness.tasks.readers.formats import task_of
from rolltap.harness.tasks.readers.rows import Row
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.sandbox.base import SandboxSettings
from rolltap.sandbox.choose import choose_sandbox
from rolltap.sandbox.paths import scratch_folder
from rolltap.verifiers.base import Attempt, VerifierContext

MODELS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")
TARGET = 0.995


@dataclass(frozen=True)
class Solution:
    place: str
    expected: str
    reply: str
    is_correct: bool


def read_solutions(path: Path) -> list[Solution]:
    solutions = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        row = json.loads(line)
        expected = row["ground_truth"].rpartition("A:")[2].strip()
        for model in MODELS:
            place = f"line {number}, {model}"
            solutions.append(Solution(place, expected, row[model]["solution"], row[model]["is_correct"]))
    return solutions


def last_number(solution: Solution) -> bool:
    numbers = re.findall(r"-?\d+(?:\.\d+)?", solution.reply.replace(",", ""))
    return bool(numbers) and Decimal(numbers[-1]) == Decimal(solution.expected.replace(",", ""))


def plain_math_verify(solution: Solution) -> bool:
    return bool(math_verify.verify(math_verify.parse(solution.expected), math_verify.parse(solution.reply)))


async def expected_answer(solutions: list[Solution]) -> list[bool]:
    """Score each solution with the verifier that a task row gets by default."""
    means = VerifierContext(await choose_sandbox(SandboxSettings(), print))
    paid = []
    with scratch_folder() as folder:
        for solution in solutions:
            data = {"instruction": "Solve it.", "expected_answer": solution.expected}
            task = task_of(Row(data, solution.place, 1, folder, TaskSettings()))
            verdict = await task.verifiers[0].verify(Attempt(task.task_id, "", data, solution.reply, folder), means)
            if verdict.score.value is None:
                sys.exit(f"{solution.place} is unscored: {verdict.score.evidence}")
            paid.append(verdict.score.value == 1)
    return paid


def report(name: str, solutions: list[Solution], paid: list[bool]) -> bool:
    """Print a checker's figures and disagreements. Returns whether it meets the target."""
    disputed = [solution for solution, pays in zip(solutions, paid, strict=True) if pays != solution.is_correct]
    wrong_paid = sum(not solution.is_correct for solution in disputed)
    agreement = 1 - len(disputed) / len(solutions)
    print(f"{name}: agrees on {agreement:.2%}, pays {wrong_paid} wrong, refuses {len(disputed) - wrong_paid} right")
    for solution in disputed:
        label = "right" if solution.is_correct else "wrong"
        print(f"  {solution.place}: labelled {label}, expected {solution.expected}, ends {solution.reply[-70:]!r}")
    return agreement >= TARGET and wrong_paid == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    solutions = read_solutions(parser.parse_args().file)
    print(f"{len(solutions)} solutions, {sum(solution.is_correct for solution in solutions)} labelled right")
    passed = report("expected_answer", solutions, asyncio.run(expected_answer(solutions)))
    report("the last number", solutions, [last_number(solution) for solution in solutions])
    report("plain math-verify", solutions, [plain_math_verify(solution) for solution in solutions])
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
