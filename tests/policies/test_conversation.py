"""Which tokens fine-tuning trains on, under templates of the forms that real models have."""

import pytest
from support.language import tiny_policy

import etude
from etude.data.prompts import DataConfig, Problem
from etude.sources.language.posing import Poser

OPEN = "{% if add_generation_prompt %}a:{% endif %}"
PLAIN = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>\n{% endfor %}" + OPEN
TOOLS = (
    "{% for tool in tools or [] %}{{ tool.name }}\n{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}+{{ call.function.name }}{% endfor %}<end>\n{% endfor %}"
) + OPEN
# As DeepSeek-R1's: a turn loses what comes before "?", and the next opens a thought.
FORGETFUL = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content.split('?')[-1] }}"
    "{{ '<end>' if m.role == 'assistant' }}{% endfor %}"
    "{% if add_generation_prompt %}a:\n{% endif %}"
)
ENDLESS = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\n{% endfor %}" + OPEN


def marked(template, turns, row=None, **data):
    """Return the conversation as the model reads it, with the trained tokens in capitals."""
    policy = tiny_policy()
    policy.tokenizer.chat_template = template
    policy.tokenizer.add_tokens(["<think>", "</think>"])
    roles = ["user", "assistant"] * len(turns)
    *prompt, reply = (
        turn if isinstance(turn, dict) else {"role": role, "content": turn}
        for role, turn in zip(roles, turns, strict=False)
    )
    problem, poser = Problem("", prompt, row or {}, reply=reply), Poser(policy, DataConfig(**data))
    posed, asked = poser.conversation(problem), poser.prompt(problem).tokens
    assert posed.tokens[: len(asked)] == asked
    pieces = zip(policy.tokenizer.convert_ids_to_tokens(posed.tokens), posed.taught, strict=True)
    return "".join(piece.upper() if taught else piece for piece, taught in pieces)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (PLAIN, "u:yes<end>\na:YES<END>\nu:go on<end>\na:X?NO<END>"),
        (FORGETFUL, "u:yesa:YES<END>u:go ona:\nX?NO<END>"),
        (ENDLESS, "u:yes\na:YES\nu:go on\na:X?NO<END>"),
        (None, "yes\n\nYES\n\ngo onX?NO<END>"),
    ],
)
def test_only_the_assistants_words_and_its_stop_are_trained(template, expected):
    assert marked(template, ["yes", "yes", "go on", "x?no"]) == expected


def test_a_system_prompt_and_a_tools_result_are_not_trained_but_its_call_is():
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add"}}]}
    turns = ["hi", call, {"role": "tool", "content": "two"}, call]
    found = marked(TOOLS, turns, {"tools": [{"name": "add"}]}, system_prompt="be")
    assert found == "add\ns:be<end>\nu:hi<end>\na:+ADD<END>\nt:two<end>\na:+ADD<END>"


CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add"}}]}
# It opens a thought that finished turns lack.
THINKING = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content.split('</think>')[-1] }}"
    "{% for call in m.tool_calls or [] %}+{{ call.function.name }}{% endfor %}"
    "<end>{% endfor %}{% if add_generation_prompt %}a:<think>\n{% endif %}"
)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("<think>\nhm</think>so", "HM</THINK>SO<END>"),
        ("so", "</THINK>\n\nSO<END>"),
        (
            {"role": "assistant", "content": "so", "reasoning_content": "hm"},
            "HM\n</THINK>\n\nSO<END>",
        ),
        (CALL | {"content": "hm</think>so"}, "HM</THINK>SO+ADD<END>"),
    ],
)
def test_a_thought_that_the_prompt_opens_is_kept_and_closed(reply, expected):
    assert marked(THINKING, ["hi", reply]) == f"u:hi<end>a:<think>\n{expected}"


def test_a_reply_is_not_cut_at_a_stop_token_in_it_and_no_call_is_lost():
    assert marked(PLAIN, ["hi", "a<end>b"]).endswith("a:A<END>B<END>")
    for turns in (["hi", CALL], ["hi", CALL, "on", "so"]):
        with pytest.raises(etude.InputError, match="leaves out the call of 'add'"):
            marked(PLAIN, turns)
