"""Published chat templates, each on a byte-level tokenizer, and what its model would say by the template's own account.

Nothing here reads rolltap's families, so it is a second opinion on them.
"""

# ruff: noqa: RUF001
import json
import os
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from rolltap.gateway.tokens.model_files import ModelFiles
from rolltap.traces.samples import shared_length

TRL = Path(find_spec("trl").origin).parent / "chat_templates"
LLAMA_CPP = Path(__file__).parents[2] / "build" / "templates"  # `make build/templates`
VLLM = Path(os.environ.get("ROLLTAP_TEST_VLLM_SOURCE", "absent")) / "examples"

_FAMILIES = r"Qwen(?!3-ASR)|gpt-oss|GLM|deepseek-ai|Kimi|MiniMax-M\d|istral|-gemma-4|meta-llama|NVIDIA|granite|LFM"
_SPECIAL = re.compile(
    r"""<\|[\w"/]+\|>|<｜[\w▁]+｜>|｜DSML｜|<\|\w+>|<\w+\|>|\[/?[A-Z_]{4,}\]|<SPECIAL_\d+>|</assistant>"""
    r"|\]<\]minimax\[>\[|\[e~\[|\]~b\]|<\w+_of_(?:turn|sentence)>"
)
_MARKUP = re.compile(r"</?(?:think|mm:think|tool_call|tool_response|arg_key|arg_value)>")

# With which a model ends a reply, by its publisher's account.
END = re.compile(
    r"</s>|<\|(?:im_end|eot_id|eot|return|call|user|observation|end_of_text|end_of_msg|content_model_end_sampling)\|>"
    r"|<｜end▁of▁sentence｜>|<turn\|>|<\|tool_response>|</assistant>|\[e~\[|<end_of_sentence>|<SPECIAL_12>"
    r"|<\|end\|>(?=<\|(?:tool|user|assistant)\|>|</s>)"
)

_SCHEMA = {
    "type": "object",
    "properties": {
        "zip": {"type": "string", "description": "A postal code."},
        "days": {"type": "integer", "description": "How many."},
        "metric": {"type": "boolean", "description": "In metres."},
        "hours": {"type": "array", "items": {"type": "number"}, "description": "Which."},
        "note": {"type": "string", "description": "Anything."},
    },
    "required": ["zip"],
}
FORECAST = [
    {"type": "function", "function": {"name": "forecast", "description": "Says the weather.", "parameters": _SCHEMA}}
]
ARGUMENTS = {"zip": "10115", "days": 3, "metric": True, "hours": [6, 7.5], "note": "  größer <b>, (x)  "}

# One template of each family that writes calls, and of each way to write them.
ROUND_TRIP = [
    *("qwen3", "qwen3_8", "qwen3_coder_v2", "llama3_1", "gptoss", "glm4moe", "glm5_3", "deepseekv3", "deepseekv3_v5"),
    *("deepseekv4_1_flash", "gemma4_v10", "lfm2_2_5_v4", "mistral_medium_3_5", "olmo3_instruct", "muse_spark"),
    *("inkling", "nemotron_3_nano", "moonshotai-Kimi-K2", "Kimi-K3", "MiniMax-M1", "MiniMax-M2", "MiniMax-M3"),
    *("mistralai-Mistral-Nemo-Instruct-2407", "NVIDIA-Nemotron-Nano-v2"),
]

# For templates that do not write calls, the form that the model's card gives.
_DOCUMENTED = {
    "lfm": lambda name, given: f"<|tool_call_start|>[{_python(name, given)}]<|tool_call_end|>",
    "olmo": lambda name, given: f"<function_calls>{_python(name, given, json.dumps)}</function_calls>",
    "phi4": lambda name, given: f"<|tool_call|>[{_object(name, given)}]<|/tool_call|>",
    "granite": lambda name, given: f"<|tool_call|>[{_object(name, given)}]",
    "smollm3": lambda name, given: f"<tool_call>\n{_object(name, given)}\n</tool_call>",
}


def _python(name, arguments, spell=repr):
    return f"{name}({', '.join(f'{key}={spell(value)}' for key, value in arguments.items())})"


def _object(name, arguments):
    return json.dumps({"name": name, "arguments": arguments})


@cache
def published():
    """Map names to files: all of TRL's, and the main families' from llama.cpp and vLLM if those are here."""
    paths = [*TRL.glob("*.jinja"), *(path for path in LLAMA_CPP.glob("*.jinja") if re.search(_FAMILIES, path.name))]
    return {path.stem: path for path in sorted([*paths, *VLLM.glob("tool_chat_template_llama4_*.jinja")])}


class Template:
    def __init__(self, name, source=None, tools=FORECAST):
        self.name = name
        self.source = source or published()[name].read_text()
        self.tools = tools
        self.documented = next((form for key, form in _DOCUMENTED.items() if key in name.lower()), None)

    def files(self):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({byte: at for at, byte in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(["<s>", "</s>", *sorted(set(_SPECIAL.findall(self.source)))])
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in sorted(set(_MARKUP.findall(self.source)))])
        named = {"bos_token": "<s>", "eos_token": "</s>"}
        return ModelFiles(tokenizer.to_str(), self.source, named, eos_ids=frozenset(), context_window=None)

    def render(self, messages, prompt=True):
        """Render with transformers. Some templates take calls only with JSON text for arguments, or with no content."""
        calls = [call for message in messages for call in message.get("tool_calls", ())]
        failure = None
        for form in (_as_is, _arguments_as_text, _calls_alone):
            try:
                text = self._render([form(message) for message in messages], prompt)
            except Exception as error:
                failure = error
                continue
            if not calls or calls[-1]["function"]["name"] in text.rpartition(_last_asked(messages))[2]:
                return text
        if failure and not self.documented:
            raise failure
        return self._render([self._written(message) for message in messages], prompt)

    def _written(self, message):
        if message["role"] == "tool" and "olmo" in self.name:
            return message | {"role": "environment"}
        calls = [self.documented(*call["function"].values()) for call in message.get("tool_calls", ())]
        return {"role": "assistant", "content": "".join(calls)} if calls else message

    def _render(self, messages, prompt):
        options = {"add_generation_prompt": prompt, "bos_token": "<s>", "eos_token": "</s>"}
        return render_jinja_template([messages], self.tools, chat_template=self.source, **options)[0][0]

    def said(self, history, reply, thought, later=()):
        """Return what the model samples for this reply, through its end token. It reasons if its prompt lets it."""
        prompt = self.render(history)
        reasoned = reply | {"reasoning_content": thought, "thinking": thought}
        whole = self.render([*history, reasoned, *later], prompt=False)
        if whole.startswith(prompt) and thought in whole:
            text = whole[len(prompt) :]
        else:
            text = self._unreasoned(history, prompt, self.render([*history, reply, *later], prompt=False))
            if prompt.rstrip().endswith("<think>"):
                text = f"{thought}\n</think>\n\n{text}"
        # Some templates repeat the turn's header, and some of DeepSeek's forget to close a single call.
        text = re.sub(r"^(<\|turn>model\n|<\|header_start\|>assistant<\|header_end\|>\n\n)", "", text)
        text = text.replace("call▁end｜><｜tool▁outputs▁begin", "call▁end｜><｜tool▁calls▁end｜><｜end▁of▁sentence")
        end = END.search(text)
        return text[: end.end()] if end else text + ("<|user|>" if "<|user|>" in self.source else "</s>")

    def _unreasoned(self, history, prompt, whole):
        """Cut out the reply, where the template writes the history differently once it has been answered."""
        last = history[-1]["content"]
        prompt, whole = prompt.rpartition(last)[2], whole.rpartition(last)[2]
        start = shared_length(prompt, whole)
        for token in re.finditer(f"{_SPECIAL.pattern}|{_MARKUP.pattern}|<TOOLCALL>|<function_calls>", whole):
            if token.start() < start < token.end():
                start = token.start()
        return re.sub(r"^\s*(<think>)?\s*</think>\s*", "", whole[start:])


def _last_asked(messages):
    called = max(at for at, message in enumerate(messages) if message.get("tool_calls"))
    return messages[called - 1]["content"]


def _as_is(message):
    return message


def _arguments_as_text(message):
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _calls_alone(message):
    return _arguments_as_text(message) | {"content": None} if message.get("tool_calls") else message


def calling(name, arguments, call_id="abcdefghi"):
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}
