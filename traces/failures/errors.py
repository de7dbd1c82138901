"""Find the error that a tool's result reports. Few APIs mark one, so this goes by the text. It reads English."""

import re

from rolltap.traces.conversation import parsed

EDGE_LINES = 3  # at each end of a result. An error in the middle is more likely part of a file that was read
SHORT = 200  # characters. A result of one such line is a message, and not data

_COMPLAINT = (
    r"\b(not found|no such|not exist|denied|not permitted|not allowed|refused|timed out|cannot|can't|could not|couldn't"
    r"|unable to|failed|invalid|illegal|unrecognized|unauthorized|forbidden|missing|too many|rate limit|syntax error"
    r"|unexpected|is a directory|not a directory|already exists|file exists)\b"
)
_EXCEPTION = re.compile(r"(E +)?[\w.]*(Error|Exception)(:|$)")
_ERROR_LINE = re.compile(
    r"(<\w+>|[\[*])?(an? )?(error|fatal|failed|exception|panic)\b(?![_(.]| *=)"  # Error: no such order
    r"|\S+ (fatal )?error\b[^:]{0,12}:"  # main.c:3:1: error: expected ';'
    r"|(http\S* |status\W+)[45]\d\d\b"
    rf"|[\w./-]+: .*{_COMPLAINT}",  # cat: notes.txt: No such file or directory
    re.IGNORECASE,
)


def reported_error(result: str) -> str | None:
    """Give the line of a tool's result that reports an error, if one does."""
    result = result.strip()
    fields = parsed(result) if result.startswith("{") else None
    if fields is not None:
        return _json_error(fields)
    if len(result) <= SHORT and "\n" not in result and re.search(_COMPLAINT, result, re.IGNORECASE):
        is_a_count_of_none = re.search(r"\b(0|no|none) (\w+ )?(failed|missing|invalid)", result, re.IGNORECASE)
        return None if is_a_count_of_none else result
    return error_line(result)


def error_line(text: str) -> str | None:
    """Pick the error out of a program's output: a traceback's last line, or else the first complaint near an end."""
    first = text.split("\n", EDGE_LINES)[:EDGE_LINES]
    last = text.rsplit("\n", EDGE_LINES)[-EDGE_LINES:]
    for line in reversed(last):
        if _EXCEPTION.match(line[:SHORT]):
            return line
    for line in first + last:
        if _EXCEPTION.match(line[:SHORT]) or _ERROR_LINE.match(line[:SHORT]):
            return line
    return None


def _json_error(fields: dict[str, object]) -> str | None:
    error = fields.get("error") or fields.get("errors")
    if isinstance(error, dict):
        error = error.get("message") or error
    if error and error is not True:
        return str(error)
    has_failed = (
        error is True
        or any(fields.get(name) is True for name in ("is_error", "isError"))
        or any(fields.get(name) is False for name in ("ok", "success"))
        or any(fields.get(name) for name in ("exit_code", "returncode"))
        or fields.get("status") == "error"
    )
    if not has_failed:
        return None
    messages = (fields.get(name) for name in ("message", "detail", "reason", "stderr", "output"))
    message = str(next(filter(None, messages), "it reported a failure")).strip()
    return error_line(message) or message
