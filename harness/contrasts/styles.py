"""Show a scene's steps as an agent would: as commands in its text, or as tool calls. Pure functions."""

import json
import random
import re
from dataclasses import dataclass
from typing import Any, Self

from rolltap.harness.contrasts.scene import Step, as_command
from rolltap.traces.types import Message, ToolCall

_COMMANDS = ("{}", "{}", "```bash\n{}\n```", "```\n{}\n```", "$ {}", "`{}`", "RUN: {}", "<cmd>{}</cmd>", "Action: {}")
_OUTPUTS = ("{}", "{}", "Output: {}", "Output:\n{}", "Observation: {}", "<output>{}</output>", "stdout: {}")
_SILENCES = ("", "", "(no output)", "(none)", "ok", "exit 0")
_SHELLS = ("bash", "bash", "shell", "run", "run_command", "execute", "terminal")
_READERS = ("read_file", "read", "view", "open_file", "get_file")
_WRITERS = ("write_file", "write", "create_file", "save")
_EDITORS = ("edit_file", "edit", "str_replace", "replace", "patch")
_REMOVERS = ("delete_file", "remove", "delete")
_TEXT_KEYS = ("content", "text", "contents")
_EDIT_KEYS = (("old", "new"), ("old_str", "new_str"), ("find", "replace"), ("search", "replacement"))
_ACKNOWLEDGEMENTS = ("ok", "OK", "done", "saved", "File updated.", '{"ok": true}', "success")
_ON_ONE_FILE = re.compile(r"(cat|rm) ([\w.][\w./-]*)")


@dataclass(frozen=True)
class Style:
    """One made-up agent's habits."""

    calls_tools: bool
    command: str
    output: str
    silence: str
    shell: str
    reader: str
    writer: str
    editor: str
    remover: str
    text_key: str
    edit_keys: tuple[str, str]
    acknowledgement: str

    @classmethod
    def drawn(cls, rng: random.Random) -> Self:
        return cls(
            calls_tools=rng.random() < 0.5,
            command=rng.choice(_COMMANDS),
            output=rng.choice(_OUTPUTS),
            silence=rng.choice(_SILENCES),
            shell=rng.choice(_SHELLS),
            reader=rng.choice(_READERS),
            writer=rng.choice(_WRITERS),
            editor=rng.choice(_EDITORS),
            remover=rng.choice(_REMOVERS),
            text_key=rng.choice(_TEXT_KEYS),
            edit_keys=rng.choice(_EDIT_KEYS),
            acknowledgement=rng.choice(_ACKNOWLEDGEMENTS),
        )

    def exchange(self, step: Step, output: str, number: int) -> tuple[Message, Message]:
        """Write a step as the agent's message, and its output as the answer to that."""
        is_domain_tool = not isinstance(step, str) and step.tool
        if not self.calls_tools and not is_domain_tool:
            reply = self.command.format(as_command(step))
            return Message("assistant", reply), Message("user", self.output.format(output or self.silence) or "(none)")
        name, arguments = self._tool_call(step)
        call = ToolCall(f"call_{number}", name, json.dumps(arguments))
        result = output or (self.silence if name == self.shell else self.acknowledgement)
        return Message("assistant", tool_calls=(call,)), Message("tool", result, tool_call_id=call.id)

    def _tool_call(self, step: Step) -> tuple[str, dict[str, Any]]:
        if isinstance(step, str):
            simple = _ON_ONE_FILE.fullmatch(step)
            if simple:
                return self.reader if simple[1] == "cat" else self.remover, {"path": simple[2]}
            return self.shell, {"command": step}
        if step.write:
            return self.writer, {"path": step.write, self.text_key: step.text}
        if step.edit:
            old, new = self.edit_keys
            return self.editor, {"path": step.edit, old: step.old, new: step.new}
        return step.tool, step.args
