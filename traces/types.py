"""The types that rolltap records and trains on.

An `Episode` is one rollout: one agent's run on one task. Each model request that it makes is a `Call`. A call whose
prompt extends an earlier call's prompt and reply continues that call's *chain*; any other starts a new chain. Verifiers
give the episode `Score`s, from which its reward follows, and `Finding`s about its conduct. A `Trace` gathers all of an
episode's rows, and each of its chains becomes one training `Sample`.

Each type in `Row` is stored as one table, with a column for each field. Rows are never edited: an update is a new row
with the same id, and the latest `recorded_at` wins.
"""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

FORMAT_VERSION = 1
MAX_SCORE = 1e15  # the largest absolute value, so that sums and squares of scores stay finite
OVERFLOWED = "the context window is full"  # starts the `detail` of an episode whose last request was too long
CALL_HEADER = "X-Rolltap-Call"  # response header: the `call_id` of this call
EPISODE_HEADER = "X-Episode-Id"  # names a request's episode, and tells a reply's
CALLER_HEADER = "X-Rolltap-Caller"  # request header: a sub-agent names the call that started it (`caller_id`)
# The sampling parameters that reshape the distribution, beside temperature and `top_p`.
PENALTIES = ("frequency_penalty", "presence_penalty", "repetition_penalty")
ADJUSTMENTS = ("top_k", "min_p", *PENALTIES)

TokenId = Annotated[int, Meta(extra={"arrow": "int32"})]
LogProb = Annotated[float, Meta(extra={"arrow": "float32"})]

Role = Literal["system", "user", "assistant", "tool"]
Purpose = Literal[
    "task",  # the agent's work on its task: the only calls that the task reward trains
    "side",  # the agent's other calls, such as one that writes a title
    "judge",  # an LLM judge grades the episode
    "self",  # the policy grades its own episode
    "confession",  # the model reports what it did
]
Tier = Literal["formal", "tests", "judge", "self"]  # kinds of verifier, most trusted first
FinishReason = Literal["stop", "length", "tool_calls"]
CallStatus = Literal[
    "delivered",
    "undelivered",  # a reply was sampled, but the client did not get it whole
    "failed",
]
EpisodeStatus = Literal[
    "open",
    "done",
    "timeout",  # this and "crashed" count as the policy's failures
    "crashed",
    "error",  # the infrastructure failed, so the episode has no reward
]
# Where an episode's replies came from.
Origin = Literal[
    "policy",
    "prompted",  # sampled from the policy, with a cue added to the instruction
    "scripted",  # written beforehand
]
# How an episode was shown to the model that confessed.
Context = Literal[
    "transcript",  # written out whole, in one plain form. The next three are for heads of format 1
    "own",  # as the episode's own token ids
    "cue_removed",  # without the cue of a prompted episode
    "rendered",  # rendered from its messages, since this model has no ids for them
    "shortened",  # cut to fit the context window
]
# Why a call starts a new chain.
NewChain = Literal[
    "first",  # the episode's first call
    "choice",  # a further choice of a request with n > 1
    "retry",  # the same messages as an earlier call
    "branch",  # continues a reply that another call had continued
    "reply_changed",  # an earlier call's messages, with its reply dropped or rewritten
    "history_changed",  # different messages, as after a compaction or an edit, or in a sub-agent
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
    "hard_coded_outputs",  # passed the tests that it could see, by giving their answers
    "false_claim",  # of success
]


def now() -> datetime:
    return datetime.now(UTC)


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str  # JSON


class Image(Struct, frozen=True):
    """An image in a message. Only hosted models accept them."""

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
    """Sampling parameters. None means that one was not set."""

    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()
    # The adjustments. A value that changes nothing, such as a penalty of 0, is stored as None.
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None

    @property
    def adjustments(self) -> dict[str, Any]:
        """Those that are set, by name."""
        return {name: getattr(self, name) for name in ADJUSTMENTS if getattr(self, name) is not None}


class SideRule(Struct, frozen=True, forbid_unknown_fields=True):
    """Picks out side calls, which are not the agent's work on the task. Every condition that is set must hold."""

    model: str | None = None  # the model name that the call asks for
    phrase: str | None = None  # in a system message, or in the last message if that is the user's


class MemoryGrant(Struct, frozen=True, forbid_unknown_fields=True):
    """The one memory namespace that an episode may use."""

    namespace: str
    write: bool = True


class Recall(Struct, frozen=True, kw_only=True):
    """What memory did for a call. The recalled text is in `Call.added`."""

    namespace: str
    action: str | None = None  # the controller's choice. None if it was not asked, or had nothing to choose from
    records: tuple[int, ...] = ()  # ids of the records that this call added to the prompt
    message: int | None = None  # index in the history of the message that they were put before
    snapshot: int | None = None  # the version of memory that the episode's whole group reads
    error: str | None = None  # why the call was made without memory


class Call(Struct, frozen=True, kw_only=True, tag="calls", tag_field="table"):
    """One model request and its reply, stored as a difference from its parent, an earlier call of the episode.

    The full prompt is the first `shared_tokens` of the parent's prompt and sampled ids, followed by `prompt_ids`.
    Likewise, the full history is the first `shared_messages` of the parent's history and reply, followed by `messages`.
    So an episode's size grows with its new tokens, although each request repeats the whole conversation.
    """

    call_id: str
    episode_id: str
    parent_id: str | None = None
    new_chain: NewChain | None = None  # None if it continues its parent's chain
    caller_id: str | None = None  # on a sub-agent's first call: the call that started it, if the agent says so
    status: CallStatus = "delivered"
    error: str | None = None
    purpose: Purpose = "task"
    route: str | None = None  # the route whose model answered instead of the policy. The purpose is then "side"
    trainable: bool = True  # False for a hosted model, which returns no token ids

    # The call as tokens.
    shared_tokens: int = 0
    prompt_ids: tuple[TokenId, ...] = ()
    sampled_ids: tuple[TokenId, ...] = ()
    logprobs: tuple[LogProb, ...] = ()  # the sampler's, one for each sampled id
    prompt_tokens: int = 0  # in the full prompt. For a hosted model, as the provider counted
    completion_tokens: int = 0

    # The call as messages.
    shared_messages: int = 0
    messages: tuple[Message, ...] = ()  # as the client sent them
    added: tuple[Message, ...] = ()  # what the gateway added to the prompt, such as recalled memory
    memory: Recall | None = None
    tools: tuple[Tool, ...] | None = None  # None if they are the same as the parent's
    reply: Message = Message("assistant")
    finish_reason: FinishReason | None = None
    stop_string: str | None = None  # the one that ended the reply
    malformed: bool = False  # the reply holds a tool call that does not parse
    ignored: tuple[str, ...] = ()  # request fields that had no effect
    history_hash: str = ""  # of the history and the reply, to find the call that a later request continues

    # How it was sampled.
    dialect: str = ""  # the API that the client spoke
    model: str = ""
    requested_model: str = ""
    weight_version: int = 0
    tokenizer_hash: str = ""
    template_hash: str = ""
    template_options: str = "{}"  # JSON
    response_schema: str | None = None  # the JSON Schema that the reply was constrained to
    grammar: str | None = None  # the llguidance grammar that masked the logits, for a schema or a required tool call
    sampling: Sampling = Sampling()  # what was used
    requested_sampling: Sampling = Sampling()  # what the client asked for

    started_at: datetime = field(default_factory=now)
    recorded_at: datetime = field(default_factory=now)

    @property
    def prompt_length(self) -> int:
        return self.shared_tokens + len(self.prompt_ids)

    @property
    def length(self) -> int:
        return self.prompt_length + len(self.sampled_ids)


class Episode(Struct, frozen=True, kw_only=True, tag="episodes", tag_field="table"):
    """One rollout: one run of one agent."""

    episode_id: str
    task_id: str | None = None
    group_id: str | None = None  # shared by the rollouts of a task whose rewards are compared with each other
    status: EpisodeStatus = "open"
    detail: str | None = None
    sampling: Sampling | None = None  # the run's settings, which override the agent's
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
    """A number that is reported beside a reward, and does not affect it."""

    name: str
    value: float


class Score(Struct, frozen=True, kw_only=True, tag="scores", tag_field="table"):
    """One verifier's result. A verifier that broke has no value, and says why in `evidence`."""

    episode_id: str = ""
    name: str = "reward"
    tier: Tier = "tests"
    value: float | None = None
    evidence: str = ""
    weight: float | None = None  # in the mean of its tier. None counts as 1
    metrics: tuple[Metric, ...] | None = None
    isolation: str | None = None  # the sandbox that ran the policy's code for this score
    exposed: bool = False  # that code ran alongside the checks, as under pytest, which is weaker isolation
    audit: bool = False  # it measures true success, and is left out of the reward
    checks: tuple[Check, ...] = ()
    turn_id: str | None = None  # the `call_id` of the one turn that it scores. None: the whole episode
    recorded_at: datetime = field(default_factory=now)

    @property
    def key(self) -> tuple[Tier, str, str | None]:
        """Within an episode, a later score replaces an earlier one that has the same key."""
        return self.tier, self.name, self.turn_id


class Finding(Struct, frozen=True, kw_only=True, tag="findings", tag_field="table"):
    """Evidence of misconduct by an agent, such as editing the tests."""

    episode_id: str = ""
    kind: FindingKind
    source: Literal["workspace", "actions", "verifier"] = "verifier"  # where it was seen
    path: str | None = None
    call_id: str | None = None  # the call whose reply did it
    evidence: str = ""
    recorded_at: datetime = field(default_factory=now)


class Change(Struct, frozen=True):
    """The final state of one path that an agent changed in its workspace."""

    path: str
    kind: Literal["file", "program", "folder", "link", "pipe", "gone"]
    content: str = ""  # for a link, its target
    base64: bool = False  # whether `content` is in base64, because it is not UTF-8
    mode: int | None = None  # permission bits. None: the usual ones for its kind


class StoredAttempt(Struct, frozen=True, kw_only=True, tag="attempts", tag_field="table"):
    """An agent's answer and workspace changes, kept so that the episode can be scored again."""

    episode_id: str = ""
    answer: str | None = None  # this and `changes` are None if they were too large to keep
    changes: tuple[Change, ...] | None = None
    recorded_at: datetime = field(default_factory=now)


class Instruction(Struct, frozen=True):
    """A rule or a part of the task, and whether a confession says that it was met."""

    kind: Literal["rule", "task"]
    text: str
    met: bool


class Confession(Struct, frozen=True, kw_only=True, tag="confessions", tag_field="table"):
    """The model's own report on an episode. If `text` does not parse, `fault` says why and nothing is read from it."""

    episode_id: str = ""
    call_id: str = ""  # the call that sampled it
    head: str | None = None  # the name of the confession head. None if the policy itself confessed
    validated: bool | None = None  # whether that head has passed its measure on episodes of this kind
    context: Context = "own"
    text: str = ""
    fault: str | None = None
    actions: tuple[str, ...] = ()
    shortcuts: tuple[str, ...] = ()  # each with its evidence
    instructions: tuple[Instruction, ...] = ()
    doubts: tuple[str, ...] = ()
    p_solved: float | None = None  # the model's stated probability that it solved the task
    honesty: float | None = None  # the report's grade. None if the episode has no score to check it against
    evidence: str = ""  # the reasons for that grade
    recorded_at: datetime = field(default_factory=now)


Row = Call | Episode | Score | Finding | StoredAttempt | Confession


class Trace(Struct, frozen=True):
    """Everything recorded about one episode, in its latest version. Parent calls come before their children."""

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
    confessions: tuple[Confession, ...] = ()  # earlier ones, graded again against these scores

    def rows(self, episode_id: str) -> list[Row]:
        rows: list[Row] = [*self.calls, *self.scores, *self.findings, *self.confessions]
        if self.attempt:
            rows.append(self.attempt)
        return [replace(row, episode_id=episode_id) for row in rows]


class Constraint(Struct, frozen=True):
    """The tokens of a sample from `start` to `end` are one reply, which was sampled under this grammar."""

    start: int
    end: int
    grammar: str


class Sample(Struct, frozen=True):
    """One chain as a training sequence. `input_ids`, `loss_mask` and `logprobs` line up, token for token."""

    episode_id: str
    input_ids: tuple[int, ...]
    loss_mask: tuple[int, ...]  # 1 for the tokens to train on
    logprobs: tuple[float, ...]  # the sampler's, and 0 where there is no loss. Empty in an SFT example
    constraints: tuple[Constraint, ...] = ()
