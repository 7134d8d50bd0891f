"""From logits to the log-probabilities of chosen tokens."""

from typing import Any

import torch
from torch import Tensor

_BLOCK_ON_CPU = 2**18  # elements that stay in a core's cache across several passes


def log_distribution(logits: Tensor, temperature: float) -> Tensor:
    """The one definition of log-probabilities: after temperature, before any top-p cut.

    Greedy decoding (temperature 0) is scored at temperature 1.
    """
    logits = logits.float()
    return (logits if temperature in (0, 1) else logits / temperature).log_softmax(-1)


def score_tokens(logits: Tensor, tokens: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Return the [N] log-probabilities of `tokens` under [N, V] logits, and the [N] entropies."""
    logprob, entropy = _Score.apply(logits, tokens, temperature)
    return logprob, entropy


def _blocks(logits: Tensor) -> list[slice]:
    rows = max(1, _BLOCK_ON_CPU // logits.shape[1]) if logits.is_cpu else len(logits)
    return [slice(start, start + rows) for start in range(0, len(logits), rows)]


class _Score(torch.autograd.Function):
    """Autograd would make six more tensors as large as the logits. This makes one."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor, temperature: float) -> Any:
        logprob, entropy = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))
        for rows in _blocks(logits):
            log_p = log_distribution(logits[rows], temperature)
            logprob[rows] = log_p.gather(1, tokens[rows, None])[:, 0]
            entropy[rows] = -log_p.exp().mul_(log_p).nansum(1)  # a forbidden token gives 0 * -inf
        ctx.save_for_backward(logits, tokens, entropy)
        ctx.temperature = temperature
        ctx.set_materialize_grads(False)
        return logprob, entropy

    @staticmethod
    def backward(ctx: Any, of_logprob: Tensor | None, of_entropy: Tensor | None) -> Any:
        logits, tokens, entropy = ctx.saved_tensors
        of_logprob = torch.zeros_like(entropy) if of_logprob is None else of_logprob
        grad, temperature = torch.empty_like(logits), ctx.temperature or 1
        for rows in _blocks(logits):
            # d logprob = onehot - p, and d entropy = -p (log p + entropy).
            log_p = log_distribution(logits[rows], temperature)
            factor = pull = of_logprob[rows, None] / temperature
            if of_entropy is not None:
                surprise = log_p.nan_to_num(neginf=0.0) + entropy[rows, None]
                factor = pull + of_entropy[rows, None] / temperature * surprise
            grad[rows] = log_p.exp_().mul_(-factor).scatter_add_(1, tokens[rows, None], pull)
        return grad, None, None
