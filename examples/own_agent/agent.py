"""An ordinary agent on the openai SDK. It knows nothing of rolltap: the SDK reads OPENAI_BASE_URL."""

import sys

from openai import OpenAI

PROBLEM = "A customer wrote: {}\nWhat is the problem, in a few words?"
TEAM = "Which team should take it: billing, shipping or accounts? One word."
EXAMPLES = [
    ("The sum on my receipt is too high.", "A wrong charge.", "billing"),
    ("The site says that my profile is locked.", "A locked profile.", "accounts"),
    ("The van went to the wrong street.", "A lost delivery.", "shipping"),
]

client = OpenAI()
messages = []


def ask(question: str, known_answer: str | None = None) -> str:
    messages.append({"role": "user", "content": question})
    reply = known_answer
    if reply is None:
        reply = client.chat.completions.create(model="gpt-4o-mini", messages=messages).choices[0].message.content
    messages.append({"role": "assistant", "content": reply})
    return reply


for ticket, problem, team in EXAMPLES:
    ask(PROBLEM.format(ticket), problem)
    ask(TEAM, team)
ask(PROBLEM.format(sys.stdin.read().strip()))
print(ask(TEAM))
