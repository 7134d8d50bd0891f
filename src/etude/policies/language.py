"""A `transformers` causal language model as a policy whose actions are tokens."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from etude.core.batch import Batch
from etude.core.errors import InputError, first_line
from etude.core.interfaces import Outputs, Policy
from etude.policies.attention import enable_layouts, hidden_states
from etude.policies.linear import use_fast_linear
from etude.policies.logits import score_tokens
from etude.policies.packing import Tokens, Tree

Messages = list[dict[str, Any]]
_LOGITS_AT_ONCE = 2**25  # 128 MB of float32


class LanguagePolicy(Policy):
    """Scores completions, with the prompt of a group computed once.

    Attributes:
        shared_up_to: Longer sequences than this take the model's ordinary, padded path.
        respond: Generates text for `predict`. The run supplies it, as it owns the engine.
    """

    traceable = False
    respond: Callable[[str | Messages, bool], str]

    def __init__(self, model: Any, tokenizer: Any, temperature: float = 1.0) -> None:
        super().__init__()
        self.model, self.tokenizer, self.temperature = model.eval(), tokenizer, temperature
        use_fast_linear(model)
        self.shared_up_to = enable_layouts(model)
        config = model.config.get_text_config()
        self.max_length: int | None = getattr(config, "max_position_embeddings", None)
        self.stop_tokens: set[int] = set()
        for owner in (tokenizer, config, model.generation_config):
            ids = getattr(owner, "eos_token_id", None)
            self.stop_tokens |= {ids} if isinstance(ids, int) else set(ids or ())

    def encode(self, prompt: str | Messages) -> list[int]:
        """Tokenise plain text as it is, or messages through the chat template."""
        if isinstance(prompt, str):
            tokens: list[int] = self.tokenizer(prompt, verbose=False)["input_ids"]
            doubled = tokens[:2] == [self.tokenizer.bos_token_id] * 2  # text that brings its own
            return tokens[1:] if doubled else tokens
        try:
            text = self.tokenizer.apply_chat_template(
                prompt, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # a template raises whatever its author chose
            raise InputError(
                f"the model's chat template refuses these messages ({first_line(error)}). Change "
                "them, or data.system_prompt."
            ) from None
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def decode(self, tokens: Tokens) -> str:
        spoken = tokens[:-1] if tokens and tokens[-1] in self.stop_tokens else tokens
        return str(self.tokenizer.decode(spoken, skip_special_tokens=True))

    def evaluate(self, obs: Any, action: Tensor) -> Outputs:
        """Return [B, T] `logprob` and `entropy`, which are 0 beyond each completion's length."""
        table = obs["prompts"]
        known = [
            row[:n]
            for row, n in zip(table["tokens"].tolist(), table["length"].tolist(), strict=True)
        ]
        prompts = [known[index] for index in obs["prompt"].tolist()]
        # The last token is predicted but never read.
        read = [
            row[: n - 1] for row, n in zip(action.tolist(), obs["length"].tolist(), strict=True)
        ]
        real = torch.arange(action.shape[1], device=action.device) < obs["length"][:, None]
        longest = max(len(p) + len(c) for p, c in zip(prompts, read, strict=True))
        score = self._score_shared if longest <= self.shared_up_to else self._score_padded
        logprob, entropy = score(prompts, read, action[real])
        blank = logprob.new_zeros(action.shape)
        return {
            "logprob": blank.masked_scatter(real, logprob),
            "entropy": blank.masked_scatter(real, entropy),
        }

    def _score_shared(
        self, prompts: Sequence[Tokens], read: Sequence[Tokens], targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        tree = Tree(prompts, read, targets.device)
        places = [
            i for path, p in zip(tree.paths, prompts, strict=True) for i in path[len(p) - 1 :]
        ]
        pairs = torch.stack([torch.tensor(places, device=targets.device), targets])
        (wanted, targets), copies = pairs.unique(dim=1, return_inverse=True)
        states = hidden_states(self.model, tree).index_select(0, wanted)
        head = self.model.get_output_embeddings()
        size = max(1, _LOGITS_AT_ONCE // head.weight.shape[0])
        sizes = [n for n in (len(states) % size, *[size] * (len(states) // size)) if n]

        def score(states: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            return score_tokens(head(states), targets, self.temperature)

        # Only the last chunk's logits are kept for the backward pass; the others are recomputed.
        *early, final = zip(states.split(sizes), targets.split(sizes), strict=True)
        parts = [checkpoint(score, *chunk, use_reentrant=False) for chunk in early] + [
            score(*final)
        ]
        logprob, entropy = (
            torch.cat(part).index_select(0, copies) for part in zip(*parts, strict=True)
        )
        return logprob, entropy

    def _score_padded(
        self, prompts: Sequence[Tokens], read: Sequence[Tokens], targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        rows = [torch.tensor([*p, *c]) for p, c in zip(prompts, read, strict=True)]
        tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True).to(targets.device)
        columns = torch.arange(tokens.shape[1], device=targets.device)
        present = columns < tokens.new_tensor([len(row) for row in rows])[:, None]
        predicts = present & (columns >= tokens.new_tensor([len(p) - 1 for p in prompts])[:, None])
        logits = self.model(input_ids=tokens, attention_mask=present.long(), use_cache=False).logits
        return score_tokens(logits[predicts], targets, self.temperature)

    def predict(self, obs: str | Messages, *, deterministic: bool = True) -> str:
        """Return the reply to text or to chat messages, prompted as in training."""
        return self.respond(obs, deterministic)

    def costs(self, batch: Batch) -> list[int]:
        obs = batch["obs"]
        prompt = obs["prompt"]
        paid = (prompt.diff(prepend=prompt[:1] - 1) != 0) | (not self.shared_up_to)
        return (obs["length"] + paid * obs["prompts"]["length"][prompt]).tolist()

    def blocks(self) -> list[nn.Module]:
        kinds = self.model._no_split_modules or ()
        found: dict[str, nn.Module] = {}
        for name, module in self.model.named_modules():
            is_block = type(module).__name__ in kinds or re.search(r"\.(layers|h)\.\d+$", name)
            if is_block and not any(name.startswith(f"{outer}.") for outer in found):
                found[name] = module
        return list(found.values())
