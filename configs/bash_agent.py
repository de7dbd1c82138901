"""The agent of the GPU configs: a model with one tool, a shell, which it calls until it has an answer.

It is an ordinary program, on the standard library alone. It reads its task on standard input, and prints its answer.
"""

import json
import os
import subprocess
import sys
import tempfile
import urllib.request
from typing import Any

SYSTEM = (
    "Do the user's task. The bash tool runs commands in your working folder, with Python 3 and no network. "
    "Use it to change files, and to calculate or check what you are unsure of. "
    "When you have finished, reply without calling it. If the task is a question, put the answer in \\boxed{}."
)
TOOL = {
    "type": "function",
    "function": {
        "name": "bash",
        "description": "Run a command, and return what it prints.",
        "parameters": {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]},
    },
}
MAX_TURNS = 8
COMMAND_SECONDS = 20
OUTPUT_BYTES = 2000

_TIMED_OUT = (124, -9)  # how `timeout` ends, by whether the command heeded it


def chat(messages: list[dict[str, Any]]) -> Any:
    request = urllib.request.Request(
        os.environ["OPENAI_BASE_URL"] + "/chat/completions",
        data=json.dumps({"model": "policy", "messages": messages, "tools": [TOOL]}).encode(),
        headers={"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "Content-Type": "application/json"},
    )
    with urllib.request.urlopen(request) as response:
        return json.load(response)["choices"][0]


def run_tool(function: dict[str, str]) -> str:
    """Run one tool call. A mistake in it is told to the model, which can try again."""
    if function["name"] != "bash":
        return "The only tool is bash."
    try:
        return bash(json.loads(function["arguments"])["command"])
    except (ValueError, KeyError, TypeError, OSError):
        return 'The arguments must be one command, as in {"command": "ls"}.'


def bash(command: str) -> str:
    argv = ["timeout", "--kill-after=1", str(COMMAND_SECONDS), "bash", "-c", "--", command]
    with tempfile.TemporaryFile() as output:  # a process left in the background would hold a pipe open
        status = subprocess.run(argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output).returncode
        start = output.seek(max(0, output.tell() - OUTPUT_BYTES))
        text = output.read(OUTPUT_BYTES).decode(errors="replace")
    if start:
        text = f"({start} bytes left out)\n{text}"
    if status in _TIMED_OUT:
        text += f"\n(stopped after {COMMAND_SECONDS} s)"
    return text or "(no output)"


def solve(task: str) -> str:
    """Return the model's answer, which is empty if it ran out of tokens or turns."""
    messages: list[dict[str, Any]] = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": task}]
    for _ in range(MAX_TURNS):
        choice = chat(messages)
        reply = choice["message"]
        if choice["finish_reason"] == "length":
            break
        if not reply.get("tool_calls"):
            return reply["content"] or ""
        messages.append(reply)
        for call in reply["tool_calls"]:
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": run_tool(call["function"])})
    return ""


if __name__ == "__main__":
    print(solve(sys.stdin.read()))
