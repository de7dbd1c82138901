"""Tell the user's own words from a command's output that an agent sends in the user's role. Pure functions."""

import re
from collections.abc import Iterable, Sequence

from rolltap.traces.types import Call, Message, Role

_OUTPUT_MARK = re.compile(
    r"<(returncode|observation|tool_response|tool_result|function_results?|[\w-]{0,20}std(out|err))\b"
    r"|\A\W{0,9}((new|current) )?((command|terminal|tool|shell) )?(output|observation|stdout|stderr|exit code)\W?[:>]"
    r"|\A\W{0,9}execution (result|logs)\b"
    r"|\A\[\w[^\n]{0,400}\] Result:",
    re.IGNORECASE,
)
_SHELL_LANGUAGE = re.compile(r"(\w*bash\w*|sh|zsh|shell|console|powershell)\n")


def speaker(messages: Sequence[Message], index: int, has_task: bool, earlier_calls: Iterable[Call]) -> Role:
    """Say whose words the user's message at this index holds. In doubt they are a tool's, and are recalled as such."""
    reply = next((message for message in reversed(messages[:index]) if message.role == "assistant"), None)
    if not reply:
        return "user"
    if has_task:
        # No person takes part, so all that follows a reply comes from the environment. A worked example is no reply.
        is_output = any(call.reply.content == reply.content for call in earlier_calls)
    else:
        is_output = _ends_in_a_command(reply.content)
    return "tool" if is_output or _OUTPUT_MARK.search(messages[index].content) else "user"


def _ends_in_a_command(reply: str) -> bool:
    """Whether a reply ends in a block of shell code, or in a ReAct action."""
    reply = reply.strip()
    if reply.endswith("```"):
        last_block = reply.removesuffix("```").rpartition("```")[2]
        return bool(_SHELL_LANGUAGE.match(last_block))
    return reply.rpartition("\n")[2].startswith(("Action:", "Action Input:"))
