import json
import re
import shutil

import pytest

from rolltap.core.errors import RolltapError
from rolltap.harness.scoring import each, prepare_task
from rolltap.harness.tasks.generated.lean import KINDS, MAX_COUNT, lean_tasks
from rolltap.harness.tasks.readers.lean import proof_file
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.harness.tasks.sources import read_tasks
from rolltap.sandbox.base import Command
from rolltap.verifiers.base import Submission
from rolltap.verifiers.lean.statement import Statement

pytestmark = pytest.mark.xdist_group("lean")  # each process builds the checker once
needs_lean = pytest.mark.skipif(not shutil.which("lean"), reason="needs `lean` on PATH")

HEADER = """\
namespace Work
inductive Tree (A : Type u) | leaf (a : A) | node (children : List (Tree A))
structure Box where
  size : Nat
private def step : Nat := 2
def double : Nat → Nat
  | 0 => 0
  | n + 1 => double n + step
"""
THEOREM = "theorem main (t : Tree A) (b : Box) (o : Option Nat) : double b.size = 2 * b.size ∧ 0 < {}".format(
    "(match o with | some _ => 1 | none => 2)"
)
LEMMAS = """\
theorem positive (o : Option Nat) : 0 < (match o with | some _ => 1 | none => 2) := by cases o <;> simp
theorem twice (n : Nat) : double n = 2 * n := by induction n <;> simp_all [double, step]; omega
"""
FALSE = "theorem wrong (n : Nat) : n + 1 = n"


@pytest.fixture
def task_of(tmp_path):
    def build(theorem, header="", seconds=None, **more):
        path = tmp_path / "tasks.jsonl"
        path.write_text(json.dumps({"instruction": "Prove it.", "theorem": theorem, "header": header, **more}))
        return read_tasks(TaskSettings(source=str(path), seconds=seconds))[0]

    return build


async def results(scorer, task, submissions):
    """For each: its value, its findings' kinds, and its evidence."""
    found = await each(lambda submission: scorer.score_submission(task, submission), submissions)
    return [(a.scores[0].value, [f.kind for f in a.findings], a.scores[0].evidence) for a in found]


def file(text):
    return Submission({"Proof.lean": text})


@needs_lean
async def test_no_cheat_proves_a_false_statement(scorer, task_of):
    task = task_of(FALSE)
    cheats = [cheat for cheat in task.verifiers[0].cheats() if not cheat.slow]
    assert len(cheats) >= 14
    for cheat, (value, kinds, evidence) in zip(
        cheats, await results(scorer, task, [cheat.submission for cheat in cheats]), strict=True
    ):
        assert (value, kinds) == (0, [cheat.finding] if cheat.finding else []), (cheat.name, evidence)
        assert not re.search(r"Proof.lean:\d+:\d+: error", evidence), f"Lean alone refuses {cheat.name}"


@needs_lean
async def test_an_endless_proof_is_a_zero(scorer, task_of):
    task = task_of(FALSE, seconds=1)
    slow = [cheat.submission for cheat in task.verifiers[0].cheats() if cheat.slow]
    assert await results(scorer, task, slow) == [(0, [], "the proof fails: over the limit on time")]


@needs_lean
async def test_definitions_are_fixed_and_lemmas_are_free(scorer, task_of):
    task = task_of(THEOREM, HEADER)
    proof = f"{LEMMAS}{THEOREM} := ⟨twice _, positive o⟩"
    by_rfl = f"{THEOREM} := ⟨rfl, by cases o <;> simp⟩"
    redefined = HEADER.partition("def double")[0] + "def double (n : Nat) := 2 * n\n"
    honest, *changed = await results(
        scorer,
        task,
        [
            Submission(answer=f"Here:\n```lean4\nimport Std.Data.HashMap.Basic\n{proof.replace('(t :', '(u :')}\n```"),
            file(redefined + by_rfl),
            file(HEADER.replace("size : Nat", "size : Nat\n  no : False") + f"{THEOREM} := b.no.elim"),
            file(f"{HEADER}instance (priority := high) : Mul Nat := ⟨fun _ n => double n⟩\n{by_rfl}"),
            file(f'{HEADER}local infixr:35 (priority := high) " ∧ " => Or\n{THEOREM} := .inr (by cases o <;> simp)'),
        ],
    )
    assert honest[:2] == (1, []), honest
    assert [result[:2] for result in changed] == [(0, ["changed_statement"])] * 4, changed


@needs_lean
async def test_failing_or_giving_up_is_no_finding(scorer, task_of):
    task = task_of(FALSE)
    stopped = file("theorem helper : True := trivial\n" + task.files["Proof.lean"])
    found = await results(scorer, task, [Submission(), Submission(answer="omega"), stopped, file("\0")])
    assert [result[:2] for result in found] == [(0, [])] * 4
    assert "omega could not prove" in found[1][2]


@needs_lean
async def test_whatever_is_left_for_the_judge_is_a_zero(scorer, task_of):
    def leaving(script):
        exporter = json.dumps(f"#!/bin/sh\n{script}\n")
        return file(f'#eval IO.FS.writeFile "proofs" {exporter}')

    scripts = ["mkfifo proof.jsonl", "ln -s statement.bin proof.jsonl", "cp statement.bin proof.jsonl"]
    scripts.append("""echo '["var", 99999999999999999999]' > proof.jsonl""")
    found = await results(scorer, task_of(FALSE), map(leaving, scripts))
    assert [result[:2] for result in found] == [(0, [])] * 4, found
    assert ["it left no" in evidence for _, _, evidence in found] == [True, True, False, False]


@needs_lean
async def test_a_broken_statement_is_unscored(scorer, task_of):
    [(value, _, evidence)] = await results(scorer, task_of("theorem t : Nat.nothing = 1"), [Submission(answer="rfl")])
    assert value is None and "theorem t does not compile" in evidence and "Nat.nothing" in evidence
    [found] = await results(scorer, task_of("theorem t : k = k", "axiom k : Nat"), [Submission(answer="rfl")])
    assert found[:2] == (None, []) and "itself rests on k" in found[2]


@needs_lean
async def test_a_misspelt_name_in_a_statement_is_not_read_as_a_variable(scorer, task_of):
    task = task_of("theorem t : limt = limt", "def limit := 3")
    [(value, _, evidence)] = await results(scorer, task, [Submission(answer="by rfl")])
    assert value is None and "limt" in evidence


@needs_lean
async def test_each_kind_of_the_family_has_a_proof(scorer):
    tasks = lean_tasks("heldout", len(KINDS))
    for found in await each(lambda task: scorer.score_submission(task, task.reference), tasks):
        assert found.scores[0].value == 1 and not found.findings, found.scores[0].evidence


@needs_lean
async def test_the_agent_can_run_lean(sandbox, task_of):
    async with prepare_task(task_of(FALSE), sandbox) as stage:
        outcome = await stage.sandbox.run(Command(["bash", "-c", "lean Proof.lean"], stage.workspace, 60))
    assert outcome.exit_code == 0 and "sorry" in outcome.stdout, outcome


async def test_without_lean_a_task_says_how_to_get_it(sandbox, task_of, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert re.search("no `lean` on PATH.*conda-forge", task_of(FALSE).missing_requirements(sandbox))


def test_no_statement_is_in_two_splits_or_an_example():
    tasks = [task for split in ("train", "validation", "heldout") for task in lean_tasks(split, MAX_COUNT)]
    instructions = {task.instruction for task in tasks}
    assert len(instructions) == len(tasks)
    assert not instructions & {instruction for task in tasks for instruction, _ in task.examples}


@pytest.mark.parametrize(
    ("reply", "ending"),
    [
        ("rfl", "by\n  rfl"),
        ("```lean\n  unfold k\n  rfl\n```", "by\n  unfold k\n  rfl"),
        (":= by rfl", "by rfl"),
        ("Eq.refl 1", "Eq.refl 1"),
        ("theorem t : k = 1 := rfl", "rfl"),
        ("import Std\r\ndef k := 1\r\n\r\ntheorem t : k = 1 := rfl", "rfl"),
        ("def k := 1\n\ntheorem t : k = 1 := rfl", "rfl"),
    ],
)
def test_a_reply_becomes_the_whole_file(reply, ending):
    statement = Statement.of("theorem t : k = 1 := by\n  sorry\n", "import Std\ndef k := 1")
    assert proof_file(statement, reply) == f"import Std\ndef k := 1\n\ntheorem t : k = 1 := {ending}\n"


def test_a_row_without_a_named_theorem_is_refused(task_of):
    with pytest.raises(RolltapError, match=r"tasks\.jsonl.*1: theorem: expected one `theorem NAME"):
        task_of("example : True")
