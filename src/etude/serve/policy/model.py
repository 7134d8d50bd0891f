"""One version of a policy, which answers several requests in one pass."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from etude.core.embodiment import join_rows
from etude.core.errors import InputError, NonFiniteError
from etude.core.rng import Rng
from etude.policies import contract
from etude.policies.control import ControlPolicy
from etude.policies.worlds.model import CANNOT_ACT, WorldModel
from etude.run.load import placed
from etude.serve.policy.requests import Request

_SMALL = 5_000_000  # weights, below which threads wait for each other more than they help
_NOT_FINITE = "The policy gave a NaN or an infinity. Check the observation's units and range."


@dataclass(frozen=True)
class Answer:
    output: np.ndarray
    """What `predict` gives for a batch."""
    memory: np.ndarray | None
    version: str
    seconds: float


class Model:
    """Loads a policy, and tries it once, so that its first request is as quick as the others."""

    def __init__(self, path: Path, device: str, trust: bool) -> None:
        job, card = placed(path, None, trust, device)
        if not isinstance(job.policy, contract.Deployable):
            raise InputError(f"{path} is a language model. Give a control or embodied policy.")
        if isinstance(job.policy, WorldModel):
            raise InputError(CANNOT_ACT)
        self.policy, self.runtime = job.policy, job.runtime
        self.small = sum(weights.numel() for weights in self.policy.parameters()) < _SMALL
        self.parts, self.facts = contract.parts(job.policy), contract.describe(job.policy, card)
        if not all(weights.isfinite().all() for weights in self.policy.parameters()):
            raise InputError(f"{path} holds a NaN or an infinity. Use an earlier checkpoint.")
        self.answer([Request([part.blank(1) for part in self.parts], [""], single=True)])

    def answer(self, requests: Sequence[Request]) -> list[Answer]:
        """They must agree on `deterministic`."""
        started = time.perf_counter()
        columns = zip(*(request.arrays for request in requests), strict=True)
        arrays, memory = [join_rows(list(column)) for column in columns], None
        if isinstance(self.policy, ControlPolicy):
            output, memory = self._act(self.policy, arrays, requests)
        else:
            texts = [text for request in requests for text in request.instructions]
            obs = contract.observation(self.policy, arrays) | {"instruction": texts}
            output = self.policy.predict(obs, deterministic=requests[0].deterministic)
        if not all(np.isfinite(x).all() for x in (output, memory) if x is not None):
            raise NonFiniteError(_NOT_FINITE)
        answers, start = [], 0
        made = self.facts["version"], time.perf_counter() - started
        for request in requests:
            rows, start = slice(start, start + request.rows), start + request.rows
            answers.append(Answer(output[rows], None if memory is None else memory[rows], *made))
        return answers

    @torch.no_grad()
    def _act(
        self, policy: Any, arrays: list[np.ndarray], requests: Sequence[Request]
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """As `predict`, but with each request's own memory."""

        def tensor(array: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(array.copy()).to(self.runtime.device)

        state = rng = None
        if policy.remembers:
            state = torch.cat(
                [
                    policy.initial_states(each.rows) if each.memory is None else tensor(each.memory)
                    for each in requests
                ]
            )
        if not requests[0].deterministic:
            rng = Rng(tensor(np.random.default_rng().integers(2**62, size=len(arrays[0]))))
        obs = contract.observation(policy, list(map(tensor, arrays)))
        outputs, state = policy.act(obs, state, rng)
        action = outputs["action"].cpu().numpy()
        if np.isnan(action).any():  # which would pass for an action in an integer type
            raise NonFiniteError(_NOT_FINITE)
        return policy.to_env(action), None if state is None else state.cpu().numpy()
