"""Tell the user's own words from a command's output that an agent sends in the user's role. Pure functions."""

import re
from collections.abc import Iterable, Sequence

from rolltap.traces.types import Call, Message, Role

_OUTPUT_MARK = re.compile(
    r"\W{0,9}(returncode|tool_response|tool_result|function_results?|[\w-]{0,20}std(out|err))\W?[:>]"
    r"|\W{0,9}((new|current) )?((command|terminal|tool|shell) )?(output|observation|exit code)\W?[:>]"
    r"|\W{0,9}execution (result|logs)\b"
    r"|\[\w[^\n]{0,400}\] Result:",
    re.IGNORECASE,
)
_COMMAND = re.compile(r"```(\w{0,9}bash\w*|sh|zsh|shell|console|powershell)\n|^Action( Input)?:", re.MULTILINE)
_PERSON = re.compile(
    r"(thanks|thank you|ok|okay|great|yes|no|please|actually|also|that|from now on|always|never)[ ,.!]", re.IGNORECASE
)


def is_output(messages: Sequence[Message], index: int, has_task: bool, earlier_calls: Iterable[Call]) -> bool:
    """Whether the user's message at this index is surely a command's output."""
    if _OUTPUT_MARK.match(messages[index].content):
        return True
    reply = _reply_before(messages, index)
    # No person takes part in a task, so all that follows a reply comes from the environment. An example is no reply.
    return has_task and reply is not None and any(call.reply.content.strip() == reply for call in earlier_calls)


def speaker(messages: Sequence[Message], index: int, has_task: bool, earlier_calls: Iterable[Call]) -> Role:
    """Say whose words that message holds. In doubt they are a tool's, and are still recalled as such."""
    if is_output(messages, index, has_task, earlier_calls):
        return "tool"
    reply = _reply_before(messages, index)
    if has_task or not reply or _PERSON.match(messages[index].content):
        return "user"
    ends_in_a_bare_block = reply.endswith("```") and reply.removesuffix("```").rpartition("```")[2].startswith("\n")
    return "tool" if ends_in_a_bare_block or _COMMAND.search(reply) else "user"


def _reply_before(messages: Sequence[Message], index: int) -> str | None:
    return next(
        (message.content.strip() for message in reversed(messages[:index]) if message.role == "assistant"), None
    )
