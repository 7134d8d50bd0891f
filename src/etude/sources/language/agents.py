"""Experience from groups of an agent's episodes. Each is one row, with all of its threads."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from etude.agents.runner import Cue, Play, Runner
from etude.agents.trace import Trace
from etude.core.batch import Batch
from etude.core.console import warn
from etude.core.errors import EtudeError, InputError, NonFiniteError, first_line
from etude.core.tracebacks import formatted
from etude.data.prompts import Problem, for_model
from etude.engines.interface import Completion, SamplingConfig
from etude.policies.packing import common_start
from etude.policies.passage import shared_prompts, table
from etude.rewards.scorer import Reward, Scorer
from etude.sources.language.answers import Attempt
from etude.sources.language.posing import Posed, Poser
from etude.sources.language.prompts import Group, PromptSource


class AgentAnswerer:
    """Takes the place of an `Answerer`. Each episode is scored as soon as it ends."""

    def __init__(self, runner: Runner, poser: Poser, scorer: Scorer | None) -> None:
        self.runner, self.poser, self.scorer, self.engine = runner, poser, scorer, runner.engine
        self._ahead: dict[int, Play] = {}

    def _plays(
        self, problems: Sequence[Posed], keys: np.ndarray, config: SamplingConfig
    ) -> dict[int, Play]:
        plays = {}
        for posed, key in zip(problems, keys.tolist(), strict=True):
            begun = self._ahead.pop(key, None)
            plays[key] = begun or Play(self.runner, self._cue(posed.problem), key, config)
        return plays

    def _cue(self, problem: Problem) -> Cue:
        if problem.images:
            raise InputError(f"{problem.where} has an image, and agents take only text.")
        messages: Any = for_model(problem.prompt, self.poser.data.system_prompt, chat=True)
        return Cue(messages, self.poser.text(problem), problem.row)

    def foresee(self, problems: Sequence[Posed], keys: np.ndarray, config: SamplingConfig) -> None:
        """Let these begin while others end. A later call asks for them by their keys."""
        self._ahead |= self._plays(problems, keys, config)

    def abandon(self) -> None:
        self._ahead.clear()
        self.runner.abandon()

    def __call__(
        self, problems: Sequence[Posed], keys: np.ndarray, config: SamplingConfig
    ) -> list[Attempt]:
        posed = dict(zip(self._plays(problems, keys, config).values(), problems, strict=True))
        texts: dict[Play, str] = {}
        playing = self.runner.play(list(posed), list(self._ahead.values()))

        def cases() -> Iterator[tuple[str, Problem]]:
            for play in playing:
                if isinstance(play.error, EtudeError):
                    raise play.error
                if play.error is None:
                    texts[play], problem = _answer(play), posed[play].problem
                    asked, said = len(play.cue.messages), play.agents[0].conversation
                    goes_on = _contents(said[:asked]) == _contents(play.cue.messages)
                    yield texts[play], replace(problem, turns=said[asked:-1] if goes_on else ())

        try:
            zero = (Reward(0.0, {}, None) for _ in cases())
            scored = list(zero) if self.scorer is None else self.scorer.stream(cases())
        except BaseException:
            self.abandon()
            raise
        rewards = dict(zip(texts, scored, strict=True))
        return [_attempt(p, posed[p], texts.get(p, ""), rewards.get(p)) for p in posed]


def _contents(messages: Sequence[dict[str, Any]]) -> list[Any]:
    return [message["content"] for message in messages]


def _answer(play: Play) -> str:
    """An agent that was refused a turn has no answer, unless it returns one."""
    if play.result is not None and not isinstance(play.result, str):
        raise InputError(
            f"The agent returned {play.result!r:.80}. Return the text that reward.name scores, or "
            "nothing for the model's last reply. Put a score of your own into episode.bonus."
        )
    if play.result is not None:
        return str(play.result)
    lead = play.agents[0]
    return lead.last.text if lead.last and play.ending != "time" and not lead.spent else ""


def _attempt(play: Play, posed: Posed, text: str, reward: Reward | None) -> Attempt:
    trace, where = play.trace(), posed.problem.where
    if reward is None:
        assert play.error is not None
        why = f"The agent raised {type(play.error).__name__} for {where}: {first_line(play.error)}."
        reward = Reward.failed(why, None, formatted(play.error))
    for numbers in (play.bonus, trace.notes):
        for name, value in numbers.items():
            if not hasattr(value, "__float__") or not math.isfinite(value):
                raise NonFiniteError(
                    f"The agent set '{name}' to {value!r} for {where}. Give a finite number."
                )
            numbers[name] = float(value)
    if play.bonus and reward.failure is None:
        total = reward.total + sum(play.bonus.values())
        reward = replace(reward, total=total, parts=reward.parts | play.bonus)
    completion = Completion(trace.sampled, finished=trace.ending == "done")
    return Attempt(posed, completion, text, reward, trace)


def _row(trace: Trace, prompt: list[int], follows: bool) -> dict[str, list[Any]]:
    """Lay an episode's threads end to end, less the `prompt` if the first `follows` it."""
    row: dict[str, list[Any]] = defaultdict(list)
    for number, thread in enumerate(trace.threads):
        skipped = len(prompt) if follows and not number else 0
        count = len(thread.tokens) - skipped
        row["action"] += thread.tokens[skipped:]
        row["logprob"] += thread.logprobs[skipped:]
        row["opens"] += [not skipped, *[False] * (count - 1)]
        row["speaker"] += [thread.agent] * count
        row["weight"] += [place >= thread.left_out for place in range(skipped, skipped + count)]
    if not trace.threads:  # a row can't be empty, so it gets a token that weighs nothing
        row = {"action": [0], "logprob": [0.0], "opens": [False], "speaker": [0], "weight": [False]}
    mask = [logprob is not None for logprob in row["logprob"]]
    weight = [float(all(both)) for both in zip(mask, row["weight"], strict=True)]
    return row | {"mask": mask, "weight": weight, "logprob": [x or 0.0 for x in row["logprob"]]}


def rows_of(groups: Sequence[Sequence[Trace]]) -> Batch:
    """Return the keys of a batch that hold tokens. A group shares what its episodes begin with."""
    prompts, rows = [], []
    for group in groups:
        shared = common_start([trace.threads[0].prompt for trace in group if trace.threads] or [[]])
        prompts.append(shared or [0])
        rows += [_row(trace, prompts[-1], follows=bool(shared)) for trace in group]
    batch = {name: table([row[name] for row in rows])[0] for name in rows[0]}
    traces = [trace for group in groups for trace in group]
    mask, opens = batch.pop("mask"), batch.pop("opens")
    return batch | {
        "obs": {
            "prompts": shared_prompts(prompts, [()] * len(prompts)),
            "prompt": torch.tensor([i for i, group in enumerate(groups) for _ in group]),
            "length": torch.tensor([len(row["action"]) for row in rows]),
            "mask": mask,
            "opens": opens,
        },
        "turns": torch.tensor([trace.turns for trace in traces]),
        "version": torch.tensor([trace.version for trace in traces]),
    }


def traces_of(attempts: Sequence[Attempt]) -> list[Trace]:
    return [attempt.trace for attempt in attempts if attempt.trace is not None]


def agent_meta_of(attempts: Sequence[Attempt]) -> dict[str, list[Any]]:
    return {
        "notes": [trace.notes for trace in traces_of(attempts)],
        "ending": [trace.ending for trace in traces_of(attempts)],
        "scored": [(attempt.reward.parts, attempt.reward.failure) for attempt in attempts],
    }


class AgentSource(PromptSource):
    """With staleness to spare, the next batch's episodes begin while this one's slowest end.

    They rest while new weights are loaded, and go on with those.
    """

    answerer: AgentAnswerer
    _warned = False

    def __init__(self, *arguments: Any, staleness: int) -> None:
        super().__init__(*arguments)
        self._staleness, self._batches = staleness, 0

    def collect(self, version: int) -> Batch:
        self.answerer.runner.version = version
        self._batches += 1
        # Batch n is learned by version n, and its episodes are as old as their first turn.
        if self._staleness and self._batches - version <= self._staleness:
            posed, keys = self._posed(self.clock + self.groups.prompts, list(self.units), 0)
            self.answerer.foresee(posed, keys, self.sampling)
        return super().collect(version)

    def _tokens(self, groups: list[Group], version: int) -> Batch:
        batch, config = rows_of(list(map(traces_of, groups))), self.answerer.runner.stage.config
        most = self.sampling.max_new_tokens
        teams = (traces_of([attempt])[0].threads for group in groups for attempt in group)
        helpers = torch.tensor([len({thread.agent for thread in team} - {0}) for team in teams])
        batch["limit"] = config.most_tokens(most) + helpers * config.most_tokens(most, sub=True)
        return self._ids(batch["obs"]["prompt"], version) | batch

    def _batch(self, groups: list[Group], version: int) -> Batch:
        batch = super()._batch(groups, version)
        if not (batch["turns"].any() or self._warned):
            self._warned = True
            warn("In no episode did the agent get a reply from the model, so nothing is learned.")
        batch["meta"] |= agent_meta_of([attempt for group in groups for attempt in group])
        return batch

    def _note(self, attempt: Attempt) -> None:
        super()._note(attempt)
        (trace,), recent = traces_of([attempt]), self._recent
        recent["turns"].append(trace.turns)
        recent["sequences"].append(len(trace.threads))
        recent["tool_calls"].append(len(trace.calls))
        recent["tool_errors"] += trace.calls
        for name, value in trace.notes.items():
            recent[f"agent/{name}"].append(value)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"batches": self._batches}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._batches = state.get("batches", 2**62)  # another kind of run: never look ahead
        self.answerer.abandon()

    def close(self) -> None:
        self.answerer.abandon()
