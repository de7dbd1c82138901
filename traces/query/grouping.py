"""Keep the groups of a folder's failures up to date."""

import msgspec

from rolltap.traces.failures.groups import Group, grouped
from rolltap.traces.failures.symptoms import Symptoms
from rolltap.traces.query.database import Database

USUAL_SHARE = 0.2  # a metric's value that so many passes have does not explain a failure

_FAILURES = "SELECT symptoms, count(*) FROM summary WHERE symptoms IS NOT NULL GROUP BY symptoms ORDER BY symptoms"
_USUAL_FLAGS = f"""
    WITH passed AS (
        SELECT episode_id, unnest(metrics) AS metric FROM scores
        WHERE episode_id IN (SELECT episode_id FROM summary WHERE success IS NOT NULL AND NOT failed)
    )
    SELECT metric.name, metric.value::INTEGER FROM passed WHERE metric.value IN (0, 1) GROUP BY ALL
    HAVING count(DISTINCT episode_id) >= {USUAL_SHARE} * (SELECT count(DISTINCT episode_id) FROM passed)"""


class Grouping:
    """It fills the table `grouped`, which gives the `failure_group` for each value of `symptoms` in `summary`."""

    def __init__(self, database: Database) -> None:
        self.groups: dict[str, Group] = {}  # by id
        self._database = database
        self._inputs: object = None
        database.run("CREATE TABLE grouped (symptoms VARCHAR, failure_group VARCHAR)")

    def update(self) -> None:
        """Group the failures again, if they have changed."""
        counts = dict(self._database.rows(_FAILURES))
        usual_flags = set(self._database.rows(_USUAL_FLAGS))
        if (counts, usual_flags) == self._inputs:
            return
        symptoms = {text: msgspec.json.decode(text, type=Symptoms) for text in counts}
        group_of = grouped({symptoms[text]: count for text, count in counts.items()}, usual_flags)
        self.groups = {group.id: group for group in group_of.values()}
        group_ids = [group_of[own].id for own in symptoms.values()]
        self._database.run("TRUNCATE grouped")
        self._database.run(
            "INSERT INTO grouped SELECT unnest(?::VARCHAR[]), unnest(?::VARCHAR[])", [*symptoms], group_ids
        )
        self._inputs = counts, usual_flags
