"""Bring a memory file of format 1 up to date.

In format 1, a judge marked records as superseded, as transitions or as repeats, and was often wrong. Its verdicts are
taken back by new standings, so nothing is overwritten. What `update` superseded must stay so. The file does not say who
set a state, but `update` set it in the very next standing after it stored the successor, and outside any episode. A
judge's verdict on a direct write can look the same, and then stays too.
"""

from rolltap.memory.store.database import MEMORY_FORMAT, Database

_TAKE_BACK_VERDICTS = """
INSERT INTO standings
SELECT NULL, standing.space, standing.record, 'current', NULL, standing.shelved, FALSE, standing.correction
FROM standings standing
JOIN records record ON record.id = standing.record
JOIN records successor ON successor.id = standing.successor
WHERE standing.version = (SELECT max(version) FROM standings WHERE record = record.id)
AND record.kind != 'lesson'
AND NOT (standing.merged AND record.text = successor.text)
AND NOT (
    standing.state = 'superseded' AND NOT standing.merged AND successor.episode IS NULL
    AND EXISTS (
        SELECT 1 FROM standings cause WHERE cause.record = record.id AND cause.successor = successor.id
        AND (
            cause.version - 1 = (SELECT min(version) FROM standings WHERE record = successor.id)
            -- Forgetting a record in the middle of several updates joined the two beside it.
            OR (SELECT state FROM standings WHERE version = cause.version + 1) = 'erased'
        )
    )
)
"""

# A message that waited to be summarised is drawn instead. A reply had no job of its own.
_DRAW_WAITING_TURNS = """
INSERT OR IGNORE INTO chores
SELECT 'draw', events.space, events.id FROM chores JOIN events ON chores.item IN (events.id, events.answers)
WHERE chore IN ('draw', 'summarise')
"""


def migrate(db: Database) -> None:
    if db.value("PRAGMA user_version") == MEMORY_FORMAT:
        return
    with db.writing():
        if db.value("PRAGMA user_version") == 1:  # another program may have done it meanwhile
            db.run(_TAKE_BACK_VERDICTS)
            db.run(_DRAW_WAITING_TURNS)
            db.run("DELETE FROM chores WHERE chore != 'draw'")
            db.run(f"PRAGMA user_version = {MEMORY_FORMAT}")
