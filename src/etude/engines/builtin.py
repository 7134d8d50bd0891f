"""Generates with the very weights that are being trained, so there is nothing to sync."""

import itertools
import queue
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from etude.core.devices import Runtime
from etude.engines.cache import DecodeCache, Memory, distinct
from etude.engines.interface import Engine, Pending, Request, SamplingConfig
from etude.engines.sampling import Draft, extend
from etude.policies.attention import hidden_states
from etude.policies.language import LanguagePolicy
from etude.policies.linear import packed_weights


class BuiltinEngine(Engine):
    """Has no thread of its own: whoever waits decodes a token for every live request.

    Between two tokens, waiting requests take the places of those that have ended.
    """

    def __init__(self, policy: LanguagePolicy, runtime: Runtime) -> None:
        self.policy, self.runtime = policy, runtime
        self._waiting: deque[Draft] = deque()
        self._live: list[Draft] = []
        self._cache = DecodeCache()
        self._lock = threading.RLock()
        self._packed: ExitStack | None = None
        self._in_turn = False
        self._weights = object()
        """Stands for the present weights, for which alone a `Memory` holds."""

    def submit(self, requests: Sequence[Request], config: SamplingConfig) -> list[Pending]:
        drafts = [Draft(request, config) for request in requests]
        self._waiting.extend(drafts)
        return [draft.pending for draft in drafts]

    def abort(self, pending: Iterable[Pending]) -> None:
        if unwanted := {each for each in pending if not each.done()}:
            with self._lock:
                for draft in [*self._live, *self._waiting]:
                    draft.completion.aborted |= draft.pending in unwanted
                for _ in range(len(self._waiting)):
                    if (draft := self._waiting.popleft()).completion.aborted:
                        draft.pending.set_result(draft.completion)
                    else:
                        self._waiting.append(draft)
                self._retire()

    def completed(self, pending: Iterable[Pending]) -> Iterator[Pending]:
        ended: queue.SimpleQueue[Pending] = queue.SimpleQueue()
        awaited = list(pending)
        for each in awaited:
            each.add_done_callback(ended.put)
        for _ in awaited:
            while ended.empty():
                with self._lock:
                    if ended.empty():
                        self._step()
            yield ended.get()

    def advance(self) -> bool:
        with self._lock:
            if busy := bool(self._live or self._waiting):
                self._step()
        return busy

    @contextmanager
    def turn(self) -> Iterator[None]:
        self._in_turn, self._weights = True, object()
        try:
            yield
        finally:
            with self._lock:
                self._in_turn = False
                self._retire()

    @torch.no_grad()
    def _step(self) -> None:
        newcomers = self._newcomers()
        try:
            with self.runtime.autocast():
                if self._packed is None and (rows := len(self._live) + len(newcomers)) > 1:
                    self._packed = ExitStack()
                    self._packed.enter_context(packed_weights(self.policy.model, rows))
                if not newcomers or self._returns(newcomers[0]):
                    self._decode(newcomers)
                elif newcomers[0].longest <= self.policy.shared_up_to:
                    self._read(newcomers)
                else:
                    self._decode_plainly(newcomers)
        except BaseException as error:  # half a step leaves the cache of no use to anyone
            for draft in {*self._live, *newcomers}:
                draft.pending.set_exception(error)
            self._live = []
            raise
        finally:
            self._retire()

    def _newcomers(self) -> list[Draft]:
        """Take the next requests, once a quarter of the places is free: a pass reads them all."""
        if not self._waiting:
            return []
        size = self._waiting[0].config.batch_size
        free = size - len(self._live)
        # Without layouts a batch can't hold padding safely, so its prompts are equally long.
        kind = self._kind(self._waiting[0])
        if free < (1 if kind < 0 else min(len(self._waiting), max(1, size // 4))):
            return []
        waiting = list(self._waiting)
        chosen = list(itertools.islice((d for d in waiting if self._kind(d) == kind), free))
        for draft in chosen:
            self._waiting.remove(draft)
        return chosen

    def _kind(self, draft: Draft) -> int:
        if draft.longest > self.policy.shared_up_to:
            return len(draft.request.prompt)
        memory = draft.request.memory
        holds = memory and self._in_turn and memory.weights is self._weights
        return -1 if holds and memory.length < len(draft.request.prompt) else 0

    def _returns(self, draft: Draft) -> bool:
        return self._kind(draft) < 0

    def _read(self, drafts: list[Draft]) -> None:
        """Read each distinct prompt once, and draw the first tokens."""
        prompts = [draft.request.prompt for draft in drafts]
        images = [draft.request.images for draft in drafts]
        tree, seen = self.policy.lay_out(prompts, list(map(len, prompts)), images)
        ends = [path[-1] for path in tree.paths]
        positions = seen["position_ids"][:, 0].amax(0) if seen else tree.positions
        self._cache.admit(tree, (positions[ends] + 1).tolist(), max(d.longest for d in drafts))
        self._live += drafts
        self._extend(drafts, hidden_states(self.policy.model, tree, seen), ends)

    def _decode(self, returning: list[Draft]) -> None:
        """Draw a token for each live request. The same pass reads what is new in `returning`."""
        last = [draft.completion.tokens[-1] for draft in self._live]
        unread = []
        for draft in returning:
            memory: Memory = draft.request.memory
            self._cache.restore(memory, draft.longest)
            unread.append(draft.request.prompt[memory.length :])
        self._live += returning
        ends = self._cache.feed(last, unread, self.policy.model.device)
        self._extend(self._live, hidden_states(self.policy.model, self._cache), ends)

    def _extend(self, drafts: list[Draft], states: Tensor, ends: list[int]) -> None:
        firsts, copies = distinct(ends)
        logits = self.policy.model.get_output_embeddings()(states[[ends[at] for at in firsts]])
        extend(
            drafts, logits[copies] if len(firsts) < len(ends) else logits, self.policy.stop_tokens
        )

    def _retire(self) -> None:
        """Hand out what has ended, and free what only a busy engine needs."""
        if ended := [draft for draft in self._live if not draft.goes_on]:
            for slot, draft in enumerate(self._live):
                if draft.request.remember and not (draft.goes_on or draft.completion.aborted):
                    draft.completion.memory = self._cache.memory(slot, self._weights)
            order = self._cache.keep([draft.goes_on for draft in self._live])
            self._live = [self._live[slot] for slot in order]
        if not self._live:
            self._cache = DecodeCache()
            if self._packed is not None and not (self._waiting or self._in_turn):
                self._packed.close()
                self._packed = None
        for draft in ended:
            draft.pending.set_result(draft.completion)

    def _decode_plainly(self, drafts: list[Draft]) -> None:
        """Let `generate` manage whatever cache the model has, but choose every token here."""
        model, stops = self.policy.model, sorted(self.policy.stop_tokens)

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            forced = torch.full_like(logits, -torch.inf)
            if rows := [row for row, draft in enumerate(drafts) if draft.goes_on]:
                extend([drafts[row] for row in rows], logits[rows], stops)
                forced[rows, [drafts[row].completion.tokens[-1] for row in rows]] = 0
            return forced

        plain: Any = GenerationConfig(
            max_new_tokens=max(draft.config.max_new_tokens for draft in drafts),
            do_sample=False,
            eos_token_id=stops or None,
            pad_token_id=stops[0] if stops else 0,
        )
        # The model's own defaults, such as a repetition penalty, would fill in what is unset.
        own, model.generation_config = model.generation_config, plain
        try:
            tokens = torch.tensor([draft.request.prompt for draft in drafts], device=model.device)
            model.generate(
                tokens, attention_mask=torch.ones_like(tokens), logits_processor=[choose]
            )
        finally:
            model.generation_config = own
        for draft in drafts:
            draft.pending.set_result(draft.completion)
