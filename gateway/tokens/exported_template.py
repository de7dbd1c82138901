"""A chat template that does by itself what the gateway does around a model's own, for use without rolltap.

It is a prelude, which rewrites `messages` and `tools` as `Codec.render` does, and then the model's template unchanged.
The gateway takes the prelude off again, so it adds nothing twice and records the same template as in training.
"""

import json
import re
from typing import cast, get_args

from rolltap.gateway.settings import Family
from rolltap.gateway.tokens.tool_formats import AFTER_TOOLS, BEFORE_TOOLS

_OPENING = "{#- rolltap prelude, family "
_ENDING = "{#- The model's own template follows. rolltap serves only that, and applies the above itself. #}\n"
_PRELUDE = re.compile(f"{re.escape(_OPENING)}({'|'.join(get_args(Family))}) .*?{re.escape(_ENDING)}", re.DOTALL)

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

_TOOLS_AS_TEXT = r"""
{%- set rolltap = namespace(messages=[], lines=[BEFORE_TOOLS]) %}
{%- if tools %}
    {%- for given in tools | map(attribute='function') %}
        {%- set rolltap.lines = rolltap.lines + [{'name': given.name, 'description': given.get('description'),
                                                  'parameters': given.get('parameters', {})} | tojson] %}
    {%- endfor %}
    {%- set rolltap.listed = (rolltap.lines + [AFTER_TOOLS]) | join('\n') %}
    {%- if messages[0].role == 'system' %}
        {%- set messages = [{'role': 'system', 'content': messages[0].content ~ '\n\n' ~ rolltap.listed}]
                           + messages[1:] %}
    {%- else %}
        {%- set messages = [{'role': 'system', 'content': rolltap.listed}] + messages %}
    {%- endif %}
{%- endif %}
{%- for message in messages %}
    {%- if message.role == 'tool' %}
        {%- set rolltap.lines = ['<tool_response>', message.content, '</tool_response>'] %}
        {%- if not loop.first and loop.previtem.role == 'tool' %}
            {%- set rolltap.lines = [rolltap.messages[-1].content] + rolltap.lines %}
            {%- set rolltap.messages = rolltap.messages[:-1] %}
        {%- endif %}
    {%- else %}
        {%- set rolltap.lines = [message.content] if message.content else [] %}
        {%- for call in message.tool_calls or [] %}
            {%- set given = call.function or call %}
            {%- set arguments = given.arguments if given.arguments is string else (given.arguments or {}) | tojson %}
            {%- set rolltap.lines = rolltap.lines + ['<tool_call>{"name": ' ~ given.name | tojson(ensure_ascii=true)
                                                     ~ ', "arguments": ' ~ arguments ~ '}</tool_call>'] %}
        {%- endfor %}
    {%- endif %}
    {%- set role = 'user' if message.role == 'tool' else message.role %}
    {%- set rolltap.messages = rolltap.messages + [{'role': role, 'content': rolltap.lines | join('\n')}] %}
{%- endfor %}
{%- set messages, tools = rolltap.messages, none %}
""".replace("BEFORE_TOOLS", json.dumps(BEFORE_TOOLS)).replace("AFTER_TOOLS", json.dumps(AFTER_TOOLS))


def with_prelude(template: str, family: Family, shows_later_system: bool) -> str:
    steps = [_NORMALISED, _ONE_SYSTEM_MESSAGE * (not shows_later_system), _TOOLS_AS_TEXT * (family == "fallback")]
    return "".join(
        [f"{_OPENING}{family} (it rewrites messages and tools as in training) #}}", *steps, _ENDING, template]
    )


def without_prelude(template: str) -> tuple[str, Family | None]:
    """The model's own template, and the family that a prelude was written for."""
    prelude = _PRELUDE.match(template)
    return (template[prelude.end() :], cast(Family, prelude[1])) if prelude else (template, None)
