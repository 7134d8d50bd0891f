import contextlib

from etude.core.config import validate
from etude.data.prompts import Problem
from etude.rewards.scorer import RewardConfig, Scorer


def problem(line=9, prompt="q", images=(), **row):
    return Problem(f"d.jsonl, line {line}", prompt, {"prompt": prompt} | row, images)


def scoring(reward, **keys):
    """Open a scorer for a name or a function."""
    name, given = (reward, None) if isinstance(reward, str) else ("own:function", reward)
    return contextlib.closing(Scorer.find(validate(RewardConfig, {"name": name} | keys), given))


def two_parts(completion, row):
    return {"a": 1, "b": 2}
