"""An ordinary agent on the openai SDK. It knows nothing of rolltap: the SDK reads OPENAI_BASE_URL."""

import sys

from openai import OpenAI

client = OpenAI()
messages = [{"role": "user", "content": f"A customer wrote: {sys.stdin.read()}\nWhat is the problem, in a few words?"}]


def ask() -> str:
    reply = client.chat.completions.create(model="gpt-4o-mini", messages=messages).choices[0].message.content
    messages.append({"role": "assistant", "content": reply})
    return reply


ask()
messages.append({"role": "user", "content": "Which team should take it: billing, shipping or accounts? One word."})
print(ask())
