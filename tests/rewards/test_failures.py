import pickle

import pytest

from etude.core.errors import EtudeError
from etude.rewards.scorer import Failures, Reward, RewardConfig

FINE = Reward(1.0, {}, "1")


def test_a_few_failures_warn_once_and_too_many_stop_with_the_traceback(capsys):
    failed = pickle.loads(pickle.dumps(Reward.failed("It broke.", None, "Traceback: line 3")))
    failures = Failures(RewardConfig(max_failures=0.25))
    for batch in ([], [FINE], [failed, *[FINE] * 3], [failed, *[FINE] * 3]):
        failures.check(batch)
    assert capsys.readouterr().err.count("It broke.") == 1
    with pytest.raises(EtudeError, match=r"(?s)1 of 3 .*max_failures=0.25.*It broke.*line 3"):
        failures.check([FINE, failed, FINE])
