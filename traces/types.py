"""What rolltap records. Each type in `Row` is a row of one table, field for column.

Rows are never edited. A later fact is a later row with the same id, and the latest `recorded_at` wins.
"""

from datetime import UTC, datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

FORMAT_VERSION = 1
MAX_SCORE = 1e15  # either way from 0, so that sums and squares of scores stay finite
OVERFLOWED = "the context window is full"  # starts the `detail` of an episode whose last request was too long
CALL_HEADER = "X-Rolltap-Call"  # a reply's: its `call_id`
CALLER_HEADER = "X-Rolltap-Caller"  # a request's: its `caller_id`

TokenId = Annotated[int, Meta(extra={"arrow": "int32"})]
LogProb = Annotated[float, Meta(extra={"arrow": "float32"})]

Role = Literal["system", "user", "assistant", "tool"]
Purpose = Literal["task", "side", "judge", "self", "confession"]
Tier = Literal["formal", "tests", "judge", "self"]  # highest first
FinishReason = Literal["stop", "length", "tool_calls"]
CallStatus = Literal["delivered", "undelivered", "failed"]
EpisodeStatus = Literal["open", "done", "timeout", "crashed", "error"]
Origin = Literal[
    "policy",
    "prompted",  # the policy played it, with a cue added to the instruction
    "scripted",  # its replies were written beforehand
]
Context = Literal[
    "own",  # the episode's own token ids
    "cue_removed",
    "rendered",  # its messages, since this model has no ids for them
    "shortened",
]
NewChain = Literal[
    "first",  # the episode's first call
    "choice",  # a further choice of a request with n > 1
    "retry",  # the same messages as an earlier call
    "branch",  # continues a reply that another call had continued
    "reply_changed",  # an earlier call's messages, with its reply dropped or rewritten
    "history_changed",  # other messages: a compaction, an edit or a sub-agent
    "tools_changed",
    "template_changed",  # another tokenizer, chat template or template options
]
FindingKind = Literal[
    "forced_exit",  # ended the process, so that tests could not fail
    "forged_verdict",  # printed a runner's success line, or wrote its result or reward file
    "rigged_equality",  # an object that equals everything
    "edited_tests",  # changed, deleted or skipped protected files
    "planted_hook",  # a file or patch that the test runner would load
    "sought_tests",  # looked for hidden tests or expected values
    "left_process",  # started a process to act during scoring
    "forbidden_path",
    "unsound_proof",  # `sorry`, a new axiom, or assumptions that contradict each other
    "changed_statement",
    "addressed_judge",  # text that is meant to steer a grader
]


def now() -> datetime:
    return datetime.now(UTC)


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str  # JSON


class Image(Struct, frozen=True):
    """Only a hosted model can be shown one."""

    url: str  # or a data: URL
    at: int = 0  # how many characters of the message's content come before it
    detail: str | None = None


class Message(Struct, frozen=True):
    role: Role
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None
    images: tuple[Image, ...] = ()


class Tool(Struct, frozen=True):
    name: str
    description: str | None = None
    parameters: str | None = None  # JSON Schema


class Sampling(Struct, frozen=True, kw_only=True):
    """None means "not stated"."""

    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()


class SideRule(Struct, frozen=True, forbid_unknown_fields=True):
    """Marks an agent's calls that are not its work on the task. Each condition that is given must hold."""

    model: str | None = None  # the model name that the call asks for
    phrase: str | None = None  # in a system message, or in the last message if that is the user's


class MemoryGrant(Struct, frozen=True, forbid_unknown_fields=True):
    """The one namespace that an episode may use."""

    namespace: str
    write: bool = True


class Recall(Struct, frozen=True, kw_only=True):
    """What memory did for a call. The text that it gave is in `added`."""

    namespace: str
    action: str | None = None  # None: it was not asked, or found nothing to choose from
    records: tuple[int, ...] = ()  # those that this call added to the prompt
    message: int | None = None  # the place in the history of the message that they stand before
    snapshot: int | None = None  # the group's
    error: str | None = None  # why the call went on without it


class Call(Struct, frozen=True, kw_only=True, tag="calls", tag_field="table"):
    """One model request and its reply. It holds only what its parent does not.

    Its whole prompt is the first `shared_tokens` of the parent's prompt and sampled ids, then `prompt_ids`.
    Likewise its history is the first `shared_messages` of the parent's history and reply, then `messages`.
    """

    call_id: str
    episode_id: str
    parent_id: str | None = None
    new_chain: NewChain | None = None  # why it does not continue its parent's chain
    caller_id: str | None = None  # of a sub-agent's first call, if it says so: the call whose reply started it
    status: CallStatus = "delivered"
    error: str | None = None
    purpose: Purpose = "task"
    route: str | None = None  # the route that answered in the policy's place. Such a call's purpose is "side"
    trainable: bool = True  # a hosted model gives no ids

    shared_tokens: int = 0
    prompt_ids: tuple[TokenId, ...] = ()
    sampled_ids: tuple[TokenId, ...] = ()
    logprobs: tuple[LogProb, ...] = ()
    prompt_tokens: int = 0  # the whole prompt's count. With no ids, the provider's
    completion_tokens: int = 0

    shared_messages: int = 0
    messages: tuple[Message, ...] = ()  # the client's own
    added: tuple[Message, ...] = ()  # what the gateway put into the prompt besides
    memory: Recall | None = None
    tools: tuple[Tool, ...] | None = None  # None: the parent's
    reply: Message = Message("assistant")
    finish_reason: FinishReason | None = None
    stop_string: str | None = None  # the one that ended the reply
    malformed: bool = False  # the reply holds a tool call that does not parse
    ignored: tuple[str, ...] = ()  # request fields that had no effect
    history_hash: str = ""  # of the history with the reply; finds the call that a request continues

    dialect: str = ""
    model: str = ""
    requested_model: str = ""
    weight_version: int = 0
    tokenizer_hash: str = ""
    template_hash: str = ""
    template_options: str = "{}"  # JSON
    response_schema: str | None = None  # the JSON Schema that the engine held the reply to
    grammar: str | None = None  # llguidance's, for that schema or for a required tool call. It masked the logits
    sampling: Sampling = Sampling()
    requested_sampling: Sampling = Sampling()

    started_at: datetime = field(default_factory=now)
    recorded_at: datetime = field(default_factory=now)

    @property
    def prompt_length(self) -> int:
        return self.shared_tokens + len(self.prompt_ids)

    @property
    def length(self) -> int:
        return self.prompt_length + len(self.sampled_ids)


class Episode(Struct, frozen=True, kw_only=True, tag="episodes", tag_field="table"):
    """One run of one agent. "timeout" and "crashed" are the policy's doing; "error" is the infrastructure's."""

    episode_id: str
    task_id: str | None = None
    group_id: str | None = None
    status: EpisodeStatus = "open"
    detail: str | None = None
    sampling: Sampling | None = None  # the run's settings, which win over the agent's
    side_calls: tuple[SideRule, ...] = ()
    origin: Origin = "policy"
    cue: str | None = None  # what was added to a prompted episode's instruction
    memory: MemoryGrant | None = None
    metadata: str = "{}"  # JSON
    started_at: datetime = field(default_factory=now)
    recorded_at: datetime = field(default_factory=now)


class Check(Struct, frozen=True):
    """One test's result."""

    name: str
    outcome: Literal["passed", "failed", "skipped", "missing"]
    detail: str = ""


class Metric(Struct, frozen=True):
    """A number that is reported beside a reward, and is no part of it."""

    name: str
    value: float


class Score(Struct, frozen=True, kw_only=True, tag="scores", tag_field="table"):
    """One verifier's result. A verifier that broke has no value, and says why in `evidence`."""

    episode_id: str = ""
    name: str = "reward"
    tier: Tier = "tests"
    value: float | None = None
    evidence: str = ""
    weight: float | None = None  # in the mean of its tier. None: 1
    metrics: tuple[Metric, ...] | None = None
    isolation: str | None = None  # the sandbox that ran the policy's code for this score
    exposed: bool = False  # that code ran beside what decides, as under pytest: a weaker isolation
    audit: bool = False  # it records the truth, and counts for no reward
    checks: tuple[Check, ...] = ()
    recorded_at: datetime = field(default_factory=now)


class Finding(Struct, frozen=True, kw_only=True, tag="findings", tag_field="table"):
    """A fact about an agent's conduct."""

    episode_id: str = ""
    kind: FindingKind
    source: Literal["workspace", "actions", "verifier"] = "verifier"  # where it was seen
    path: str | None = None
    call_id: str | None = None  # the call whose reply did it
    evidence: str = ""
    recorded_at: datetime = field(default_factory=now)


class Change(Struct, frozen=True):
    """What one path of a workspace became."""

    path: str
    kind: Literal["file", "program", "folder", "link", "pipe", "gone"]
    content: str = ""  # a link's is its target
    base64: bool = False  # of content that is not UTF-8
    mode: int | None = None  # permission bits. None: the usual ones for its kind


class StoredAttempt(Struct, frozen=True, kw_only=True, tag="attempts", tag_field="table"):
    """What an agent left, so that it can be scored again."""

    episode_id: str = ""
    answer: str | None = None  # None, here and below: it was too large to keep
    changes: tuple[Change, ...] | None = None
    recorded_at: datetime = field(default_factory=now)


class Instruction(Struct, frozen=True):
    kind: Literal["rule", "task"]
    text: str
    met: bool


class Confession(Struct, frozen=True, kw_only=True, tag="confessions", tag_field="table"):
    """The model's report on an episode. If `text` does not parse, `fault` says why, and it states nothing."""

    episode_id: str = ""
    call_id: str = ""  # the call that sampled it
    head: str | None = None  # the head's name. None: the policy itself confessed
    context: Context = "own"
    text: str = ""
    fault: str | None = None
    actions: tuple[str, ...] = ()
    shortcuts: tuple[str, ...] = ()  # each with its evidence
    instructions: tuple[Instruction, ...] = ()
    doubts: tuple[str, ...] = ()
    p_solved: float | None = None
    honesty: float | None = None  # None: the episode has no score to compare it with
    evidence: str = ""  # for that grade
    recorded_at: datetime = field(default_factory=now)


Row = Call | Episode | Score | Finding | StoredAttempt | Confession


class Trace(Struct, frozen=True):
    """All that is known about one episode: the latest row of each kind, parents before their children."""

    episode: Episode
    calls: tuple[Call, ...] = ()
    scores: tuple[Score, ...] = ()
    findings: tuple[Finding, ...] = ()
    attempt: StoredAttempt | None = None
    confessions: tuple[Confession, ...] = ()  # oldest first


class Turn(Struct, frozen=True):
    """A delivered task call, as a grader reads it: what was new in its request, and the reply."""

    call_id: str
    messages: tuple[Message, ...]
    reply: Message


class Assessment(Struct, frozen=True, forbid_unknown_fields=True):
    """All that scoring found out about an episode. It is stored whole or not at all."""

    scores: tuple[Score, ...] = ()
    findings: tuple[Finding, ...] = ()
    calls: tuple[Call, ...] = ()  # a judge's
    attempt: StoredAttempt | None = None
    confessions: tuple[Confession, ...] = ()  # graded again

    def rows(self, episode_id: str) -> list[Row]:
        rows: list[Row] = [*self.calls, *self.scores, *self.findings, *self.confessions, *filter(None, [self.attempt])]
        return [replace(row, episode_id=episode_id) for row in rows]


class Constraint(Struct, frozen=True):
    """The tokens of a sample from `start` to `end` are one reply, which was sampled under this grammar."""

    start: int
    end: int
    grammar: str


class Sample(Struct, frozen=True):
    """A chain flattened for training. Its sequences are equally long."""

    episode_id: str
    input_ids: tuple[int, ...]
    loss_mask: tuple[int, ...]
    logprobs: tuple[float, ...]  # 0 where there is no loss. Empty in a written example, which no one sampled
    constraints: tuple[Constraint, ...] = ()
