"""Writes the generated problems of the small agent recipes into agent-data/.

Each task has a few demonstrations, which show the form on its simplest kind of question.
Usage: python agent_data.py [MODEL], where MODEL is the one whose chat template they are for.
"""

import asyncio
import json
import random
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from etude.agents.shipped.search_r1 import information
from etude.agents.shipped.wideseek import WORKER, reported, team_tool
from etude.agents.tools.base import Tool, tool_of
from etude.agents.tools.calculator import calculator
from etude.agents.tools.config import PythonConfig, SearchConfig
from etude.agents.tools.execution import open_python
from etude.agents.tools.search import Local

FOLDER, DEMONSTRATIONS, PROBLEMS = Path("agent-data"), 16, 1200
STORIES = [
    ("A shop has {a} pens and gets {b} more. How many has it now?", "{a} + {b}"),
    ("A farm has {a} hens and sells {b}. How many are left?", "{a} - {b}"),
    ("A depot has {a} crates of {b} nails each. How many nails are there?", "{a} * {b}"),
    ("{b} of the {a} lamps are broken. How many work?", "{a} - {b}"),
    ("Tickets cost {b} coins each. What do {a} of them cost?", "{b} * {a}"),
    ("{b} of the {a} seats are taken. How many are free?", "{a} - {b}"),
    ("A team ran {a} metres, then another {b}. How far did it run?", "{a} + {b}"),
    ("A hall has {a} rows with {b} chairs in a row. Count the chairs.", "{a} * {b}"),
    ("One tower is {a} feet tall and another {b}. How much taller is the first?", "{a} - {b}"),
    ("After spending {b} coins, a trader has {a}. How many did he start with?", "{a} + {b}"),
    ("A mill grinds {b} sacks a day. How many does it grind in {a} days?", "{b} * {a}"),
    ("A book has {a} pages, and I have read {b}. How many must I still read?", "{a} - {b}"),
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
    ("{} lives in {}.", "Where does {} live?", "Where do {} and {} live?"),
    (
        "{} owns a boat called {}.",
        "What is the boat of {} called?",
        "What are the boats of {} and {} called?",
    ),
    ("{} has a sister named {}.", "Who is the sister of {}?", "Who are the sisters of {} and {}?"),
]


class Person(NamedTuple):
    name: str
    values: list[str]
    text: str
    kind: int

    def question(self, kind: int) -> str:
        return FACTS[kind][1].format(self.name)

    def hit(self) -> str:
        return f"Doc 1 ({self.name}): {self.text}"


def write(name: str, rows: Iterable[dict]) -> None:
    (FOLDER / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def shown(
    tool: Tool, question: str, arguments: dict, result: str, answer: str, opening: Sequence = ()
) -> dict:
    """Return a demonstration with one call."""
    messages = [
        *opening,
        {"role": "user", "content": question},
        {
            "role": "assistant",
            "tool_calls": [{"function": {"name": tool.name, "arguments": arguments}}],
        },
        {"role": "tool", "content": result},
        {"role": "assistant", "content": answer},
    ]
    return {"messages": messages, "tools": [tool.schema]}


def with_tool(name: str, tool: Tool, argument: str, kinds: list, easy: int, form: str) -> None:
    """Write problems of every kind, and demonstrations of the first `easy`."""
    rng = random.Random(0)

    def problem(kinds: list) -> tuple[str, str, str]:
        numbers = {"a": rng.randrange(1000, 10000), "b": rng.randrange(100, 1000)}
        question, given = (text.format(**numbers) for text in rng.choice(kinds))
        return question, given, str(eval(given))  # one of the expressions above

    solved = [problem(kinds[:easy]) for _ in range(DEMONSTRATIONS)]
    write(
        f"{name}-warm-up", (shown(tool, q, {argument: x}, y, form.format(y)) for q, x, y in solved)
    )
    problems = (problem(kinds) for _ in range(PROBLEMS))
    write(name, ({"question": question, "answer": result} for question, _, result in problems))


def people() -> tuple[list[Person], list[Person]]:
    """Every name is made up and used once, so only its document can answer a question."""
    rng = random.Random(0)
    syllables = [a + b for a in "bdfgklmnprstvz" for b in "aeiou"]
    made = ("".join(rng.choices(syllables, k=3)).title() for _ in range(6 * PROBLEMS))
    names, found = iter(dict.fromkeys(made)), []
    for _ in range(DEMONSTRATIONS + PROBLEMS):
        name, values = next(names), [next(names) for _ in FACTS]
        text = " ".join(fact.format(name, x) for (fact, *_), x in zip(FACTS, values, strict=True))
        found.append(Person(name, values, text, rng.randrange(len(FACTS))))
    write("documents", ({"title": person.name, "text": person.text} for person in found))
    return found[:DEMONSTRATIONS], found[DEMONSTRATIONS:]


def searches(known: list[Person], others: list[Person], tokenizer: Any) -> None:
    rows = []
    for person in known:
        asked = [{"role": "user", "content": person.question(0)}]
        text = tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
        search, answer = f"<search>{person.name}</search>", f"<answer>{person.values[0]}</answer>"
        rows += [
            {"prompt": text, "completion": search},
            {"prompt": text + search + information(person.hit()), "completion": answer},
        ]
    write("search-warm-up", rows)
    write("search", ({"question": p.question(p.kind), "answer": p.values[p.kind]} for p in others))


def teams(known: list[Person], others: list[Person], search: Tool) -> None:
    """Each question is about two people, and its answer is a table.

    A sub-agent is shown the first kind, and the second once: with one alone it never tries another.
    """

    def problem(pair: Sequence[Person], kind: int) -> dict:
        rows = "".join(f"{person.name} | {person.values[kind]}\n" for person in pair)
        question = FACTS[kind][2].format(*(person.name for person in pair))
        return {"question": question, "answer": f"```markdown\nName | Answer\n-|-\n{rows}```"}

    rows, lead, system = [], team_tool(None), [{"role": "system", "content": WORKER}]
    for number, person in enumerate(known):
        pair, kind = (person, known[number - 1]), person.kind
        question, table = problem(pair, kind).values()
        tasks = {"sub_agents": [{"prompt": each.question(kind)} for each in pair]}
        rows.append(shown(lead, question, tasks, reported([p.values[kind] for p in pair]), table))
        kind = int(number == 1)
        asked, query = person.question(kind), {"query": person.name}
        rows.append(shown(search, asked, query, person.hit(), person.values[kind], system))
    write("team-warm-up", rows)
    pairs = zip(others[::2], others[1::2], strict=True)
    write("team", (problem(pair, pair[0].kind) for pair in pairs))


FOLDER.mkdir(exist_ok=True)
with_tool("calc", tool_of(calculator), "expression", STORIES, 4, "### ANSWER: {} ###")
known, others = people()
model = [*sys.argv, "HuggingFaceTB/SmolLM2-135M-Instruct"][1]
searches(known, others, AutoTokenizer.from_pretrained(model))
teams(known, others, tool_of(Local(SearchConfig(), str(FOLDER / "documents.jsonl")).search))
python = asyncio.run(open_python(PythonConfig(sandbox="unsafe-none"), 30))  # only for its schema
with_tool("code", python, "code", PUZZLES, 3, "<answer>{}</answer>")
