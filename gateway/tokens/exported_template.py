"""A chat template that does by itself what the gateway does around a model's own, for use without rolltap.

It is a prelude, which rewrites `messages` and `tools` as `Codec.render` does, and then the model's template unchanged.
The gateway takes the prelude off again, so it adds nothing twice and records the same template as in training.
"""

import json
import re

from rolltap.gateway.tokens.chat_format import BEFORE_CALLS, BEFORE_TOOLS, ChatFormat
from rolltap.gateway.tokens.formats.calls import around_arguments

_OPENING = "{#- rolltap prelude, family "
_ENDING = "{#- The model's own template follows. rolltap serves only that, and applies the above itself. #}\n"
_PRELUDE = re.compile(f"{re.escape(_OPENING)}(\\w+) .*?{re.escape(_ENDING)}", re.DOTALL)

_NORMALISED = r"""
{%- set rolltap = namespace(messages=[], tools=[]) %}
{%- for message in messages %}
    {%- set rolltap.text = message.content or '' %}
    {%- if rolltap.text is not string %}
        {%- if rolltap.text | rejectattr('text', 'string') | list %}
            {{- raise_exception('This model was trained on text alone.') }}
        {%- endif %}
        {%- set rolltap.text = rolltap.text | map(attribute='text') | select
                                | join('' if message.role == 'assistant' else '\n') %}
    {%- endif %}
    {%- set role = 'system' if message.role == 'developer' else message.role %}
    {%- set fields = dict(message | items | selectattr(1), role=role, content=rolltap.text) %}
    {%- set rolltap.messages = rolltap.messages + [fields] %}
{%- endfor %}
{%- for tool in tools or [] %}
    {%- set given = tool.function or tool %}
    {%- set fields = {'name': given.name, 'description': given.get('description'),
                      'parameters': given.get('parameters')} %}
    {%- set rolltap.tools = rolltap.tools + [{'type': 'function',
                                              'function': dict(fields | items | rejectattr(1, 'none'))}] %}
{%- endfor %}
{%- set messages, tools = rolltap.messages, rolltap.tools or none %}
"""

_ONE_SYSTEM_MESSAGE = r"""
{%- set rolltap = namespace(opening=[], rest=[]) %}
{%- for message in messages %}
    {%- if message.role != 'system' %}
        {%- set rolltap.rest = rolltap.rest + [message] %}
    {%- elif rolltap.rest %}
        {%- set rolltap.rest = rolltap.rest + [{'role': 'user', 'content': message.content}] %}
    {%- else %}
        {%- set rolltap.opening = rolltap.opening + [message.content] %}
    {%- endif %}
{%- endfor %}
{%- set messages = ([{'role': 'system', 'content': rolltap.opening | join('\n\n')}] if rolltap.opening else [])
                   + rolltap.rest %}
"""

# From here on, a name in capitals stands for a text of the family's.
_CALL = r"""
{%- macro rolltap_call(name, arguments) %}
    {%- set whole = '{"name": ' ~ name | tojson(ensure_ascii=true) ~ ', "' ~ ARGUMENTS_KEY ~ '": ' ~ arguments ~ '}' %}
    {{- CALL_HEAD.replace('{name}', name) ~ (whole if IS_OBJECT else arguments) ~ CALL_TAIL }}
{%- endmacro %}
"""

# Each step below rewrites one message, `rolltap.wire`.
_EACH_MESSAGE = r"""
{%- set rolltap = namespace(messages=[]) %}
{%- for message in messages %}
    {%- set rolltap.wire = message %}STEPS
    {%- set rolltap.messages = rolltap.messages + [rolltap.wire] %}
{%- endfor %}
{%- set messages = rolltap.messages %}
"""

_REASONING_FIELD = r"""
    {%- if message.reasoning_content and (TAKES_BOTH or not (message.content and message.tool_calls)) %}
        {%- set rolltap.wire = dict(rolltap.wire, **{REASONING_FIELD: message.reasoning_content}) %}
    {%- endif %}"""

_ARGUMENTS_AS_TEXT = r"""
    {%- set rolltap.calls = [] %}
    {%- for call in message.tool_calls or [] %}
        {%- set arguments = call.function.arguments %}
        {%- set function = dict(call.function, arguments=arguments if arguments is string else arguments | tojson) %}
        {%- set rolltap.calls = rolltap.calls + [dict(call, function=function)] %}
        {%- set rolltap.wire = dict(rolltap.wire, tool_calls=rolltap.calls) %}
    {%- endfor %}"""

_CALLS_STAND_ALONE = r"""
    {%- if message.tool_calls %}
        {%- set rolltap.wire = dict(rolltap.wire, content=none) %}
    {%- endif %}"""

_CALLS_AS_TEXT = r"""
    {%- set rolltap.calls = [] %}
    {%- for call in message.tool_calls or [] %}
        {%- set given = call.function or call %}
        {%- set rolltap.text = given.arguments if given.arguments is string else (given.arguments or {}) | tojson %}
        {%- if IS_PYTHON and given.arguments is mapping %}
            {%- set rolltap.pairs = [] %}
            {%- for key, value in given.arguments | items %}
                {%- set rolltap.pairs = rolltap.pairs + [key ~ '=' ~ value | tojson] %}
            {%- endfor %}
            {%- set rolltap.text = rolltap.pairs | join(', ') %}
        {%- endif %}
        {%- set rolltap.calls = rolltap.calls + [rolltap_call(given.name, rolltap.text)] %}
    {%- endfor %}
    {%- if rolltap.calls %}
        {%- set lines = [message.content, CALLS_OPEN ~ rolltap.calls | join(CALLS_SEPARATOR) ~ CALLS_CLOSE] %}
        {%- set rolltap.wire = dict(rolltap.wire, content=lines | select | join('\n'), tool_calls=none) %}
    {%- elif message.role == 'tool' and RESULT_ROLE == 'user' %}
        {%- set rolltap.lines = ['<tool_response>', message.content, '</tool_response>'] %}
        {%- if not loop.first and loop.previtem.role == 'tool' %}
            {%- set rolltap.lines = [rolltap.messages[-1].content] + rolltap.lines %}
            {%- set rolltap.messages = rolltap.messages[:-1] %}
        {%- endif %}
        {%- set rolltap.wire = {'role': 'user', 'content': rolltap.lines | join('\n')} %}
    {%- elif message.role == 'tool' %}
        {%- set rolltap.wire = dict(rolltap.wire, role=RESULT_ROLE) %}
    {%- endif %}"""

_TOOLS_IN_THE_SYSTEM_MESSAGE = r"""
{%- if tools %}
    {%- if messages[0].role != 'system' %}
        {%- set messages = [{'role': 'system', 'content': ''}] + messages %}
    {%- endif %}
    {%- set rolltap = namespace(lines=[BEFORE_TOOLS], calls=[BEFORE_CALLS]) %}
    {%- for given in tools | map(attribute='function') %}
        {%- set rolltap.lines = rolltap.lines + [{'name': given.name, 'description': given.get('description'),
                                                  'parameters': given.get('parameters', {})} | tojson] %}
        {%- set keys = given.get('parameters', {}).get('properties') or {} %}
        {%- set blanks = '{' ~ keys | map('tojson') | join(': ..., ') ~ (': ...}' if keys else '}') %}
        {%- set rolltap.calls = rolltap.calls + [CALLS_OPEN ~ rolltap_call(given.name, blanks) ~ CALLS_CLOSE] %}
    {%- endfor %}
    {%- set paragraphs = [messages[0].content, (rolltap.lines + rolltap.calls) | join('\n')] %}
    {%- set shown = {TOOLS_FIELD: tools | map(attribute='function') | list | tojson} if TOOLS_FIELD
                    else {'content': paragraphs | select | join('\n\n')} %}
    {%- set messages, tools = [dict(messages[0], **shown)] + messages[1:], none %}
{%- endif %}
"""


def with_prelude(template: str, form: ChatFormat, shows_later_system: bool) -> str:
    if form.refusal:
        return template
    steps = [_REASONING_FIELD]
    if form.arguments_as_text:
        steps.append(_ARGUMENTS_AS_TEXT)
    if form.calls_stand_alone:
        steps.append(_CALLS_STAND_ALONE)
    if not form.writes_calls:
        steps.append(_CALLS_AS_TEXT)
    prelude = _CALL + _NORMALISED
    if not shows_later_system:
        prelude += _ONE_SYSTEM_MESSAGE
    prelude += _EACH_MESSAGE.replace("STEPS", "".join(steps))
    if not form.lists_tools:
        prelude += _TOOLS_IN_THE_SYSTEM_MESSAGE
    texts = _texts(form)
    prelude = re.sub("|".join(texts), lambda name: json.dumps(texts[name[0]], ensure_ascii=False), prelude)
    name = re.sub(r"\W", "_", form.family.name)
    return f"{_OPENING}{name} (it rewrites messages and tools as in training) #}}{prelude}{_ENDING}{template}"


def _texts(form: ChatFormat) -> dict[str, str | bool]:
    family = form.family
    layout = family.calls[0]
    head, tail = around_arguments(layout)
    return {
        "REASONING_FIELD": family.reasoning.field,
        "TAKES_BOTH": form.text_with_reasoning,
        "IS_PYTHON": layout.arguments == "python",
        "IS_OBJECT": "{object}" in layout.call,
        "ARGUMENTS_KEY": layout.arguments_key,
        "CALL_HEAD": head,
        "CALL_TAIL": tail,
        "CALLS_OPEN": layout.open,
        "CALLS_SEPARATOR": layout.separator,
        "CALLS_CLOSE": layout.close,
        "RESULT_ROLE": family.result_role,
        "BEFORE_TOOLS": BEFORE_TOOLS,
        "BEFORE_CALLS": BEFORE_CALLS,
        "TOOLS_FIELD": family.tools_field or "",
    }


def without_prelude(template: str) -> tuple[str, str | None]:
    """Return the model's own template, and the family that a prelude was written for."""
    prelude = _PRELUDE.match(template)
    return (template[prelude.end() :], prelude[1]) if prelude else (template, None)
