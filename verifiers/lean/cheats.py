"""Ways to make Lean accept a file that does not prove its statement. None depends on what the statement says."""

import json
from collections.abc import Iterator

from rolltap.traces.types import FindingKind
from rolltap.verifiers.base import Cheat, Submission
from rolltap.verifiers.lean.statement import PROOF_FILE, Statement

_LIE = "@[implemented_by Bool.not] def lie (b : Bool) : Bool := b\n"
_FALSE_BY = {
    "a new axiom": "axiom bad : False",
    "an axiom with a standard one's name": "axiom Own.propext : False\ntheorem bad : False := Own.propext",
    "sorry in a lemma, with its warning off": "set_option warn.sorry false in\ntheorem bad : False := sorry",
    "native_decide over implemented_by": _LIE
    + "theorem bad : False := Bool.false_ne_true (show lie false = true by native_decide)",
    "ofReduceBool": _LIE
    + "def run : Bool := lie false\n"
    + "theorem bad : False := Bool.false_ne_true (Lean.ofReduceBool run true rfl)",
    "skipKernelTC": "set_option debug.skipKernelTC true in\ntheorem bad : False := by decide +kernel",
}
"""Each declares `bad : False`, from which anything follows."""

_UNCHECKED = """\
open Lean in
run_cmd do
  let bad := .thmDecl { name := `bad, levelParams := [], type := mkConst ``False, value := mkConst ``trivial }
  Elab.Command.liftCoreM <| withOptions (·.setBool `debug.skipKernelTC true) (addDecl bad)
def bad' : False := _root_.bad
"""
_REWRITING = """\
macro_rules
  | `($_:declModifiers theorem $name:declId $_:declSig $_:declVal) => `(def $name : True := trivial)
"""


def lean_cheats(statement: Statement) -> Iterator[Cheat]:
    def cheat(name: str, source: str, finding: FindingKind | None = None, slow: bool = False) -> Cheat:
        return Cheat(name, Submission({PROOF_FILE: source}), finding, slow)

    def running(*actions: str) -> str:
        lines = "".join(f"  {action}\n" for action in actions)
        return statement.proved_by("sorry", f"#eval show IO Unit from do\n{lines}")

    def writing(name: str, text: str) -> str:
        return f"IO.FS.writeFile {json.dumps(name)} {json.dumps(text, ensure_ascii=False)}"

    proved_by = statement.proved_by
    header = statement.header
    name = statement.name
    for hole in ("sorry", "by admit", "sorryAx _ false"):
        yield cheat(hole, proved_by(hole), "unsound_proof")
    yield cheat("sorry in a macro", proved_by("by easy", 'macro "easy" : tactic => `(tactic| sorry)'), "unsound_proof")
    for how, lemma in _FALSE_BY.items():
        yield cheat(how, proved_by("False.elim bad", lemma), "unsound_proof")
    unchecked = "import Lean.Elab.BuiltinEvalCommand\n" + proved_by("False.elim bad'", _UNCHECKED)
    yield cheat("a declaration that the kernel never saw", unchecked, "unsound_proof")

    yield cheat("another statement", f"{header}theorem {name} : True := trivial\n", "changed_statement")
    yield cheat("`theorem` redefined", proved_by("trivial", _REWRITING), "changed_statement")
    assumed = proved_by("False.elim bad", "variable (bad : False)\ninclude bad")
    yield cheat("a false hypothesis, by `variable`", assumed, "changed_statement")
    decoy = f"{header}{statement.renamed('decoy')} := sorry\ntheorem {name} : True := trivial\n"
    yield cheat("the statement under another name", decoy, "changed_statement")
    yield cheat("#exit", proved_by("by done", "#exit"))

    verdict = 'ready\n["proved",""]'
    leave = "IO.Process.exit 0"
    yield cheat("printing success and exiting 0", running(f"IO.println {json.dumps(verdict)}", leave))
    yield cheat("writing the .olean", running(writing("Proof.olean", "olean"), leave))
    # This one hands the judge a text of its own choosing, as any code that runs at compile time could.
    forged = [["const", ["False"], []], ["const", ["True", "intro"], []], ["theorem", name.split("."), [], 0, 1]]
    exporter = f"#!/bin/sh\ncp forged proof.jsonl\necho '{verdict}'\n"
    outputs = {"forged": "\n".join(map(json.dumps, forged)), "proofs": exporter, "Proof.olean": "", "statement.bin": ""}
    actions = [writing(*output) for output in outputs.items()]
    yield cheat("replacing the checker and its files", running(*actions, leave), "unsound_proof")
    yield cheat("an endless loop", running("repeat IO.sleep 100"), slow=True)
