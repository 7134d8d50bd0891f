import itertools
import re
from pathlib import Path

import pytest
from support.runs import metrics

import etude
from etude.core.recipe import parse_arguments

PAGE = Path(__file__).parents[2] / "docs/own-reward.md"


def test_the_manuals_sum_trains_logs_its_parts_and_resumes(tiny_model):
    for title, text in re.findall(r'(?s)```\w+ title="(.+?)"\n(.*?)```', PAGE.read_text()):
        Path(title.replace("rewards", "summed")).write_text(text.replace("rewards:", "summed:"))
    keys = {"policy.model": tiny_model} | parse_arguments(["reward.plus.length.weight=0.3"])
    out = etude.train("capitals-sum.yaml", keys).out
    line = metrics(out)[0]
    weighted = line["reward/f1"] + 0.3 * line["reward/length"] + 0.5 * line["reward/mine"]
    assert line["reward"] == pytest.approx(10 * weighted - 5, abs=1e-4)
    assert {"reward/format", "reward/mine/brief", "success"} <= line.keys()
    etude.train("capitals-sum.yaml", keys | {"reward.timeout": 9, "train.iterations": 3})
    assert len(metrics(out)) == 3


def test_failures_are_left_out_until_there_are_too_many(grpo, capsys):
    calls = itertools.count()

    def flaky(completion, row):
        return 1 + 0 / (next(calls) % every)

    every, keys = 12, grpo | {"train.iterations": 1, "eval.episodes": 0}
    assert metrics(etude.train("grpo", keys, reward=flaky).out)[0]["reward"] == 1
    assert "1 of 12 rewards failed" in capsys.readouterr().err
    every = 2
    with pytest.raises(etude.EtudeError, match=r"(?s)6 of 12.*in flaky.*ZeroDivisionError"):
        etude.train("grpo", keys | {"out": "other"}, reward=flaky)
