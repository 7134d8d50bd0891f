"""Generates with the very weights that are being trained, so there is nothing to sync."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from etude.core.devices import Runtime
from etude.engines.cache import DecodeCache
from etude.engines.interface import Completion, Engine, Pending, Request, SamplingConfig
from etude.engines.sampling import Sampler
from etude.policies.attention import hidden_states
from etude.policies.language import LanguagePolicy
from etude.policies.linear import packed_weights
from etude.policies.packing import Tree


class BuiltinEngine(Engine):
    def __init__(self, policy: LanguagePolicy, runtime: Runtime) -> None:
        self.policy, self.runtime = policy, runtime

    def submit(self, requests: Sequence[Request], config: SamplingConfig) -> list[Pending]:
        pending = [Pending() for _ in requests]
        for each, completion in zip(pending, self.generate(requests, config), strict=True):
            each.set_result(completion)
        return pending

    def abort(self, pending: Iterable[Pending]) -> None:
        """Every request has ended by the time that `submit` returns."""

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], config: SamplingConfig) -> list[Completion]:
        longest = max(len(request.prompt) for request in requests) + config.max_new_tokens
        shared = longest <= self.policy.shared_up_to
        # Without layouts a batch can't hold padding safely, so its prompts are equally long.
        kinds = defaultdict(list)
        for index, request in enumerate(requests):
            kinds[0 if shared else len(request.prompt)].append(index)
        done: dict[int, Completion] = {}
        rows, model = min(len(requests), config.batch_size), self.policy.model
        with self.runtime.autocast(), packed_weights(model, rows) if rows > 1 else nullcontext():
            for indices in kinds.values():
                for start in range(0, len(indices), rows):
                    batch = [requests[index] for index in indices[start : start + rows]]
                    sampler = Sampler(batch, config, self.policy.stop_tokens)
                    decode = self._decode_shared if shared else self._decode_plainly
                    decode([request.prompt for request in batch], sampler)
                    done |= zip(indices[start:], sampler.completions, strict=False)
        return [done[index] for index in range(len(requests))]

    def _decode_shared(self, prompts: list[Sequence[int]], sampler: Sampler) -> None:
        """Read each distinct prompt once, then decode only the sequences that go on."""
        model = self.policy.model
        head = model.get_output_embeddings()
        tree = Tree(prompts, [()] * len(prompts), model.device)
        cache = DecodeCache(tree, sampler.config.max_new_tokens)
        states = hidden_states(model, tree)[[path[-1] for path in tree.paths]]
        rows = list(range(len(prompts)))
        while True:
            tokens = sampler.extend(rows, head(states))
            order = cache.keep([sampler.goes_on(row) for row in rows])
            if not order:
                return
            rows = [rows[slot] for slot in order]
            cache.feed([tokens[slot] for slot in order])
            states = hidden_states(model, cache)
            cache.advance()

    def _decode_plainly(self, prompts: list[Sequence[int]], sampler: Sampler) -> None:
        """Let `generate` manage whatever cache the model has, but choose every token here."""
        model, stops = self.policy.model, sorted(self.policy.stop_tokens)

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            forced = torch.full_like(logits, -torch.inf)
            if rows := [row for row in range(len(prompts)) if sampler.goes_on(row)]:
                forced[rows, sampler.extend(rows, logits[rows])] = 0
            return forced

        plain: Any = GenerationConfig(
            max_new_tokens=sampler.config.max_new_tokens,
            do_sample=False,
            eos_token_id=stops or None,
            pad_token_id=stops[0] if stops else 0,
        )
        # The model's own defaults, such as a repetition penalty, would fill in what is unset.
        own, model.generation_config = model.generation_config, plain
        try:
            tokens = torch.tensor(prompts, device=model.device)
            model.generate(
                tokens, attention_mask=torch.ones_like(tokens), logits_processor=[choose]
            )
        finally:
            model.generation_config = own
