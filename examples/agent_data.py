"""Writes the generated problems of the small agent recipes into agent-data/.

Each task has a few demonstrations, which show the form on its simplest kind of question.
Usage: python agent_data.py [MODEL], where MODEL is the one whose chat template they are for.
"""

import asyncio
import json
import random
import sys
from pathlib import Path

from transformers import AutoTokenizer

from etude.agents.shipped.search_r1 import information
from etude.agents.tools.base import tool_of
from etude.agents.tools.calculator import calculator
from etude.agents.tools.config import PythonConfig
from etude.agents.tools.execution import open_python

FOLDER, DEMONSTRATIONS, PROBLEMS = Path("agent-data"), 16, 1200
STORIES = [
    ("A shop has {a} pens and gets {b} more. How many has it now?", "{a} + {b}"),
    ("A farm has {a} hens and sells {b}. How many are left?", "{a} - {b}"),
    ("A depot has {a} crates of {b} nails each. How many nails are there?", "{a} * {b}"),
    ("Tickets cost {b} coins each. What do {a} of them cost?", "{b} * {a}"),
    ("{b} of the {a} seats are taken. How many are free?", "{a} - {b}"),
    ("A team ran {a} metres, then another {b}. How far did it run?", "{a} + {b}"),
]
PUZZLES = [
    ("What is the sum of all whole numbers below {a}?", "sum(range({a}))"),
    ("What is the remainder of {a} divided by {b}?", "{a} % {b}"),
    ("How many digits has {a} to the power of {b}?", "len(str({a} ** {b}))"),
    ("What is the sum of the whole numbers from {b} that are below {a}?", "sum(range({b}, {a}))"),
    ("{a} sweets go into bags of {b}. How many are left over?", "{a} % {b}"),
    ("What is the square of {a}?", "{a} ** 2"),
]
FACTS = [
    ("{} lives in {}.", "Where does {} live?"),
    ("{} owns a boat called {}.", "What is the boat of {} called?"),
    ("{} has a sister named {}.", "Who is the sister of {}?"),
]
rng = random.Random(0)


def write(name, rows):
    (FOLDER / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def with_tool(name, tool, argument, kinds, form):
    """Write problems of every kind, and demonstrations of the first three."""

    def problem(kinds):
        numbers = {"a": rng.randrange(1000, 10000), "b": rng.randrange(100, 1000)}
        question, given = (text.format(**numbers) for text in rng.choice(kinds))
        return question, given, str(eval(given))  # one of the expressions above

    def shown(question, given, result):
        call = {"function": {"name": tool.name, "arguments": {argument: given}}}
        messages = [
            {"role": "user", "content": question},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": result},
            {"role": "assistant", "content": form.format(result)},
        ]
        return {"messages": messages, "tools": [tool.schema]}

    write(f"{name}-warm-up", (shown(*problem(kinds[:3])) for _ in range(DEMONSTRATIONS)))
    problems = (problem(kinds) for _ in range(PROBLEMS))
    write(name, ({"question": question, "answer": result} for question, _, result in problems))


def searches(tokenizer):
    """Every name is made up and used once, so only its document can answer a question."""
    syllables = [a + b for a in "bdfgklmnprstvz" for b in "aeiou"]
    made = ("".join(rng.choices(syllables, k=3)).title() for _ in range(6 * PROBLEMS))
    names, documents, problems, shown = iter(dict.fromkeys(made)), [], [], []
    for number in range(DEMONSTRATIONS + PROBLEMS):
        person, values = next(names), [next(names) for _ in FACTS]
        facts = [fact.format(person, value) for (fact, _), value in zip(FACTS, values, strict=True)]
        documents.append({"title": person, "text": " ".join(facts)})
        kind = rng.randrange(len(FACTS)) if number >= DEMONSTRATIONS else 0
        question = FACTS[kind][1].format(person)
        if number >= DEMONSTRATIONS:
            problems.append({"question": question, "answer": values[kind]})
            continue
        asked = [{"role": "user", "content": question}]
        text = tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
        search = f"<search>{person}</search>"
        found = information(f"Doc 1 ({person}): {documents[-1]['text']}")
        shown += [
            {"prompt": text, "completion": search},
            {"prompt": text + search + found, "completion": f"<answer>{values[kind]}</answer>"},
        ]
    write("documents", documents)
    write("search-warm-up", shown)
    write("search", problems)


FOLDER.mkdir(exist_ok=True)
with_tool("calc", tool_of(calculator), "expression", STORIES, "### ANSWER: {} ###")
searches(AutoTokenizer.from_pretrained([*sys.argv, "HuggingFaceTB/SmolLM2-135M-Instruct"][1]))
python = asyncio.run(open_python(PythonConfig(sandbox="unsafe-none"), 30))  # only for its schema
with_tool("code", python, "code", PUZZLES, "<answer>{}</answer>")
