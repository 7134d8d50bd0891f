"""Reads which option of a multiple-choice question a completion has picked."""

import re
from collections.abc import Iterable
from string import ascii_uppercase
from typing import Any

from etude.core.errors import InputError
from etude.data.prompts import Problem, answers_of
from etude.rewards.grader import Case, Grader, require_answers
from etude.rewards.reward import NoScore
from etude.rewards.verifiers import Verdict, verdict

Options = dict[str, str]
"""Each letter with its text, which is empty where the row does not list it."""

_MARKUP = re.compile(
    r"\\(?:text|math)[a-z]*|\\[()\[\]]|[*`${}\"\u201c\u201d]|(?<!\w)_+|(?<!_)_++(?!\w)"
)
_BARE = re.compile(r"[(\[']?([A-Za-z])[)\]'.:]*")
_MARKED = re.compile(r"(?:\\boxed\{|<answer>)\s*\(?([A-Za-z])\)?\s*[}<]")
_STATEMENT = re.compile(
    r"\b(?:answer|option|choice)\s*(?:(?:is|would be|must be|should be|will be)\b\s*:?|[:=])\s*"
    r"|\banswer to [^.\n]{1,40}? is\b\s*"
    r"|\bI(?:'ll| will| would|'d)? (?:choose|pick|select|go with)\b\s*",
    re.IGNORECASE,
)
_CORRECTION = re.compile(r"\b(final|actually|wait|but|however|so|thus|therefore)\b", re.IGNORECASE)
# A sentence goes on if more options follow it: "A. Or B", "A. B. C."
_END = re.compile(
    r"(?:[.!?;]\s|\n)(?!\s*(?:(?i:or|and|also|maybe|perhaps)\b|\(?[A-Z](?:[.)]|$|\n)|\u27e8))"
    r"|\b(?:because|since|as|while|whereas|which|unlike)\b"
)
_MENTION = re.compile(
    r"\u27e8(?P<text>[A-Z])\u27e9"
    r"|(?<!\w)\((?P<bracketed>[A-Za-z])\)"
    r"|\b(?i:option|choice|letter) (?P<called>[A-Za-z])\b"
    r"|(?:^|(?<=\bor )|(?<=\band )|(?<=, )|(?<=/))(?P<small>[a-z])(?=[,)/]|\.(?!\w)|$| or | and )"
    r"|(?<![\w'\u2019\u00b0])(?<!\w[.-])(?P<capital>[A-Z])(?![\w'\u2019]|[.-]\w)"
)
_WORD_FOLLOWS = re.compile(r" (?!(?:is|or|and|because|since|as|seems|looks)\b)[a-z0-9\u27e8]")
_DENIED_BEFORE = re.compile(r"(?:\bnot|n't|\bnor|\bneither|than|instead of)(?: be)? $", re.I)
_DENIED_AFTER = re.compile(r"[.)]? (?:is|are)(?: not\b|n't| wrong| incorrect| false)")


def _plain(text: str) -> str:
    return " ".join(_MARKUP.sub("", text).split()).removesuffix(".").casefold()


def options_of(row: dict[str, Any]) -> Options:
    choices = row.get("choices")
    texts = choices if isinstance(choices, list) and choices else [""] * 10
    return {letter: _plain(str(text)) for letter, text in zip(ascii_uppercase, texts, strict=False)}


def _whole(text: str, options: Options) -> str | None:
    """Return the option that `text` is, by its letter or by all of its words."""
    if (bare := _BARE.fullmatch(text.strip())) and bare[1].upper() in options:
        return bare[1].upper()
    plain = _plain(text)
    return next((letter for letter, words in options.items() if words and words == plain), None)


def _mark_texts(text: str, options: Options) -> str:
    """Put its letter, in angle brackets, for each option's text, which may itself hold letters."""
    letters = {words: key for key, words in options.items() if words and not _BARE.fullmatch(words)}
    if not letters:
        return text
    ordered = sorted(letters, key=len, reverse=True)
    either = "|".join(f"({re.escape(words)})" for words in ordered)
    return re.sub(
        rf"(?<![\w-])(?<!\d[.,])(?:{either})(?!\w|[.,]\d)",
        lambda match: f"\u27e8{letters[ordered[(match.lastindex or 1) - 1]]}\u27e9",
        text,
        flags=re.IGNORECASE,
    )


def _named(text: str, options: Options) -> set[str]:
    """Return the options that a text puts forward. Letters count before texts in passing."""
    letters: set[str] = set()
    texts: set[str] = set()
    beside: set[str] = set()  # texts that go with a letter, or are an alternative to one
    for match in _MENTION.finditer(text):
        letter = match[match.lastgroup or 0].upper()
        before = text[max(0, match.start() - 20) : match.start()]
        opens = not before.strip() or before.rstrip(" ")[-1] in ".!?:\n"
        is_word = match["capital"] == "I" or (match["capital"] == "A" and opens)
        if (
            letter not in options
            or (is_word and _WORD_FOLLOWS.match(text, match.end()))
            or _DENIED_BEFORE.search(before)
            or _DENIED_AFTER.match(text, match.end())
        ):
            continue
        follows = re.search(r"(\bor|\b[A-Z][.):]+) \(?$", before)
        offered = follows or text.startswith(" or ", match.end())
        if match["text"]:
            (beside if offered else texts).add(letter)
        else:
            letters.add(letter)
    return (letters or texts) | beside


def pick(text: str, options: Options) -> str | None:
    """Return the one option that a text settles on. To name several is to pick none."""
    text = _MARKUP.sub("", text.rpartition("</think>")[2]).strip()
    if letter := _whole(text, options):
        return letter
    text = _mark_texts(text, options)
    named: set[str] = set()
    since = 0
    for statement in _STATEMENT.finditer(text):
        clause = _END.split(text[statement.end() : statement.end() + 300], maxsplit=1)[0]
        if said := _named(clause.strip(), options):
            corrects = _CORRECTION.search(text, since, statement.end())
            named, since = said if corrects else named | said, statement.end()
    named = named or _named(text, options)
    return named.pop() if len(named) == 1 else None


def _right(row: dict[str, Any]) -> set[str]:
    """A number is refused, as it may be an option's text, or its place counted from 0 or 1."""
    options, answers = options_of(row), answers_of(row)
    letters = {None if answer.isdigit() else _whole(answer, options) for answer in answers}
    if not letters or None in letters:
        raise NoScore(
            f"The answer {row.get('answer')!r:.200} is not one of the letters {', '.join(options)}."
        )
    return {letter for letter in letters if letter}


class Choice(Grader):
    def require_usable(self, problems: Iterable[Problem], generated: bool) -> None:
        for problem in problems:
            require_answers(problem)
            try:
                _right(problem.row)
            except NoScore as error:
                raise InputError(
                    f"{problem.where}: {error} Give the letter, and list the options' texts in "
                    "the column 'choices'."
                ) from None

    def extract(self, completion: str, problem: Problem) -> str | None:
        marked = _MARKED.findall(completion.rpartition("</think>")[2])
        text = super().extract(completion, problem)
        if text is None or len(set(map(str.upper, marked))) > 1:
            return None
        return pick(text, options_of(problem.row))

    def grade(self, case: Case) -> Verdict:
        return verdict(case.extracted in _right(case.problem.row))
