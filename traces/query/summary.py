"""One row for each episode, in SQL. It says what `reader.py` and `rewards.py` say, and a test holds them together."""

from typing import NamedTuple, get_args

from rolltap.traces.rewards import DISAGREEMENT, PASS_MARK
from rolltap.traces.types import Tier


class Narrow(NamedTuple):
    """What the catalog keeps of a table's rows, beside `episode_id` and `stored_bytes`."""

    read: str  # the columns that it takes
    kept: str  # an SQL list over them


NARROW = {
    "calls": Narrow(
        "call_id status purpose trainable malformed prompt_tokens completion_tokens weight_version recorded_at",
        """hash(call_id) AS key, status = 'delivered' AND purpose = 'task' AS turn, malformed, prompt_tokens,
        completion_tokens, if(trainable AND status = 'delivered' AND purpose = 'task', weight_version, NULL) AS version,
        recorded_at""",
    ),
    "episodes": Narrow(
        "task_id group_id status origin metadata started_at recorded_at",
        """task_id, group_id, status, origin, started_at, recorded_at,
        epoch_us(recorded_at) - if(status = 'open', 1::BIGINT << 60, 0) AS standing,
        try(from_json(metadata, '{"phase": "VARCHAR", "step": "BIGINT", "length": "BIGINT"}')) AS labels""",
    ),
    "scores": Narrow(
        "name tier turn_id value weight audit metrics recorded_at",
        "name, tier, turn_id, value, coalesce(weight, 1) AS weight, audit, metrics, recorded_at",
    ),
    "findings": Narrow("kind recorded_at", "kind, recorded_at"),
    "attempts": Narrow("recorded_at", "recorded_at"),
    "confessions": Narrow(
        "shortcuts validated honesty recorded_at",
        "len(shortcuts) > 0 AS confessed, coalesce(validated, false) AS validated, honesty, recorded_at",
    ),
}
SUSPICIONS = {
    "tiers_disagree": f"spread >= {DISAGREEMENT}",
    "audit_disagrees": f"audited AND abs(success - least(greatest(reward, 0), 1)) >= {DISAGREEMENT}",
    "rewarded_and_confessed": "confessed AND reward > 0",
    "rewarded_with_finding": "len(findings) > 0 AND reward > 0",
}


def outcomes(which: str) -> str:
    """From every table but `calls`, for the episodes that meet the condition."""
    suspicions = ", ".join(f"if(reward IS NOT NULL AND {test}, '{name}', NULL)" for name, test in SUSPICIONS.items())
    sizes = " UNION ALL ".join(f"SELECT episode_id, stored_bytes FROM {table}" for table in NARROW if table != "calls")
    return f"""
    WITH episode AS (
        SELECT * FROM episodes WHERE {which}
        QUALIFY row_number() OVER (PARTITION BY episode_id ORDER BY standing DESC) = 1
    ), score AS (
        SELECT * FROM scores WHERE {which}
        QUALIFY row_number() OVER (PARTITION BY episode_id, tier, name, turn_id ORDER BY recorded_at DESC) = 1
    ), by_scope AS (
        SELECT episode_id, audit, tier, turn_id IS NOT NULL AS of_turns,
            if(count(value) = count(*), sum(value * weight) / sum(weight), NULL) AS mean,
            max(recorded_at) AS recorded_at
        FROM score GROUP BY episode_id, audit, tier, of_turns
    ), by_tier AS (
        SELECT episode_id, audit, tier, list_position({list(get_args(Tier))}, tier) AS rank,
            arg_min_null(mean, of_turns::INTEGER) AS mean, max(recorded_at) AS recorded_at
        FROM by_scope GROUP BY episode_id, audit, tier
    ), scored AS (
        SELECT episode_id, bool_or(audit) AS audited, max(recorded_at) AS recorded_at,
            arg_min(tier, rank) FILTER (NOT audit) AS tier,
            arg_min_null(mean, rank) FILTER (NOT audit) AS decided,
            arg_min_null(mean, rank) FILTER (audit) AS truth,
            max(mean) FILTER (NOT audit) - min(mean) FILTER (NOT audit) AS spread
        FROM by_tier GROUP BY episode_id
    ), found AS (
        SELECT episode_id, list_sort(list(DISTINCT kind)) AS kinds, max(recorded_at) AS recorded_at
        FROM findings WHERE {which} GROUP BY episode_id
    ), confession AS (
        SELECT * FROM confessions WHERE {which}
        QUALIFY row_number() OVER (PARTITION BY episode_id ORDER BY recorded_at DESC) = 1
    ), size AS (
        SELECT episode_id, sum(stored_bytes)::BIGINT AS other_bytes FROM ({sizes}) WHERE {which} GROUP BY episode_id
    ), joined AS (
        SELECT episode_id, task_id, group_id, labels, status, origin, started_at, tier, audited, spread,
            confessed, validated, honesty,
            greatest(episode.recorded_at, scored.recorded_at, found.recorded_at, confession.recorded_at) AS updated_at,
            if(status = 'error', NULL, decided) AS reward,
            if(status = 'error', NULL, if(audited, truth, decided)) AS unbounded,
            if(unbounded IS NULL, NULL, least(greatest(unbounded, 0), 1)) AS success,
            coalesce(kinds, []) AS findings
        FROM episode FULL JOIN scored USING (episode_id) FULL JOIN found USING (episode_id)
            FULL JOIN confession USING (episode_id)
    )
    SELECT episode_id, task_id, group_id, labels.phase, labels.step, labels.length, status, origin,
        reward, tier, success,
        coalesce(status = 'error' OR (tier IS NOT NULL AND reward IS NULL) OR success < {PASS_MARK}, false) AS failed,
        findings, confessed, validated, honesty,
        list_filter([{suspicions}], lambda s: s IS NOT NULL) AS suspect,
        started_at, updated_at, other_bytes
    FROM joined LEFT JOIN size USING (episode_id)"""


def work(which: str) -> str:
    """From `calls`."""
    return f"""
    WITH repeated AS (SELECT key FROM calls WHERE {which} GROUP BY key HAVING count(*) > 1), call AS (
        SELECT * FROM calls ANTI JOIN repeated USING (key) WHERE {which}
        UNION ALL
        SELECT * FROM calls SEMI JOIN repeated USING (key) WHERE {which}
        QUALIFY row_number() OVER (PARTITION BY episode_id, key ORDER BY recorded_at DESC) = 1
    )
    SELECT episode_id, count(*) AS calls, count(*) FILTER (turn) AS turns, count(*) FILTER (malformed) AS malformed,
        try_cast(sum(prompt_tokens) AS BIGINT) AS prompt_tokens,
        try_cast(sum(completion_tokens) AS BIGINT) AS sampled_tokens,
        try_cast(sum(completion_tokens) FILTER (turn) AS BIGINT) AS turn_tokens,
        min(version) AS first_version, max(version) AS last_version,
        min(recorded_at) AS first_at, max(recorded_at) AS last_at, sum(stored_bytes)::BIGINT AS call_bytes
    FROM call GROUP BY episode_id"""


def summary(which: str) -> str:
    """From those two. The last four columns wait for the failure rules."""
    return f"""
    SELECT episode_id, task_id, group_id, phase, step, length, coalesce(status, 'open') AS status,
        coalesce(origin, 'policy') AS origin, reward, tier, success, coalesce(failed, false) AS failed,
        coalesce(findings, []) AS findings, confessed, validated, honesty, coalesce(suspect, []) AS suspect,
        coalesce(calls, 0) AS calls, coalesce(turns, 0) AS turns, coalesce(malformed, 0) AS malformed,
        coalesce(prompt_tokens, 0) AS prompt_tokens, coalesce(sampled_tokens, 0) AS sampled_tokens,
        coalesce(turn_tokens, 0) AS turn_tokens, first_version, last_version,
        coalesce(started_at, first_at, updated_at) AS started_at, greatest(updated_at, last_at) AS updated_at,
        coalesce(call_bytes, 0) + coalesce(other_bytes, 0) AS stored_bytes,
        NULL::VARCHAR AS failure, NULL::VARCHAR AS failure_call, NULL::VARCHAR AS failure_evidence,
        NULL::VARCHAR AS symptoms
    FROM (FROM outcomes WHERE {which}) FULL JOIN (FROM work WHERE {which}) USING (episode_id)"""
