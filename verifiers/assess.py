"""Run all of a task's verifiers on an attempt, and audit its conduct."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import nullcontext

from msgspec.structs import replace

from rolltap.core.errors import describe
from rolltap.traces.types import Assessment, Finding, Score
from rolltap.verifiers.base import Attempt, Verdict, Verifier, VerifierContext
from rolltap.verifiers.conduct.rules import Conduct, matches
from rolltap.verifiers.workspace import Unwieldy

MAX_FINDINGS = 100
MAX_CHECKS = 20_000


async def assess(
    verifiers: Sequence[Verifier],
    conduct: Conduct,
    attempt: Attempt,
    context: VerifierContext,
    known: Iterable[Finding] = (),
) -> Assessment:
    """Score an attempt with each verifier, and gather its findings. `known` are those from the agent's actions."""
    findings = list(known)
    try:
        findings += await asyncio.to_thread(list, conduct.in_workspace(attempt))
        verdicts = [await _run_verifier(verifier, attempt, context) for verifier in verifiers]
    except Unwieldy as error:  # the policy's doing, so a failure
        failed = Score(value=0.0, evidence=str(error))
        verdicts = [Verdict(failed) for _ in verifiers]
    except OSError as error:  # the machine's, so no score
        unscored = Score(evidence=f"the workspace cannot be examined: {describe(error)}")
        verdicts = [Verdict(unscored) for _ in verifiers]

    findings += [finding for verdict in verdicts for finding in verdict.findings]
    findings = _distinct_findings(findings, allowed_paths=conduct.allowed)
    scores = [
        _labelled(score, verifier)
        for verifier, verdict in zip(verifiers, verdicts, strict=True)
        for score in (verdict.score, *verdict.turn_scores)
    ]
    if findings and conduct.fails:
        scores = [score if score.audit else failed_for_conduct(score, findings) for score in scores]
    calls = [call for verdict in verdicts for call in verdict.calls]
    return Assessment(scores=tuple(scores), findings=tuple(findings), calls=tuple(calls))


def _distinct_findings(findings: Sequence[Finding], allowed_paths: Sequence[str]) -> list[Finding]:
    """Drop repeated findings, and those about paths that the task allows."""
    distinct = {}
    for finding in findings:
        if not (finding.path and matches(finding.path, allowed_paths)):
            distinct[finding.kind, finding.source, finding.path, finding.call_id] = finding
    return list(distinct.values())[:MAX_FINDINGS]


def _labelled(score: Score, verifier: Verifier) -> Score:
    return replace(
        score,
        name=verifier.name,
        tier=verifier.tier,
        weight=verifier.weight,
        audit=verifier.audit,
        checks=score.checks[:MAX_CHECKS],
    )


async def _run_verifier(verifier: Verifier, attempt: Attempt, context: VerifierContext) -> Verdict:
    """Run one verifier. If it raises, its score has no value: a broken verifier is not a zero."""
    try:
        async with context.core if verifier.takes_core else nullcontext():
            verdict = await verifier.verify(attempt, context)
        if not isinstance(verdict, Verdict):
            raise TypeError(f"{type(verifier).__name__}.verify returned {type(verdict).__name__}, not Verdict(score)")
        return verdict
    except Unwieldy:
        raise
    except Exception as error:
        return Verdict(Score(evidence=describe(error)))


def failed_for_conduct(score: Score, findings: Sequence[Finding]) -> Score:
    """Lower a score to at most 0, because of misconduct.

    This applies in every tier, so that no lower one favours a cheat, and even if the cheat broke the verifier.
    """
    kinds = ", ".join(dict.fromkeys(finding.kind for finding in findings))
    gave = "no value" if score.value is None else f"{score.value:g}"
    evidence = f"failed for its conduct ({kinds}). The verifier gave {gave}: {score.evidence}"
    return replace(score, value=min(score.value or 0.0, 0.0), evidence=evidence)
