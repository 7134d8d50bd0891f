"""π0-FAST: PaliGemma writes a chunk's compressed spectrum, a token at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from etude.core.embodiment import Observation
from etude.core.rng import Rng
from etude.policies.embodied.families.lerobot.base import (
    Batch,
    Lerobot,
    LerobotConfig,
    pooled,
    require_no_conventions,
)
from etude.policies.embodied.families.lerobot.layout import Layout
from etude.policies.embodied.network import Features, Head, Percept

_NONE = -1  # fills a row of tokens after its end


class Pi0FastConfig(LerobotConfig):
    temperature: PositiveFloat = 1.0
    """Divides the logits when tokens are drawn."""


@dataclass(frozen=True, kw_only=True)
class _Prompt(Percept):
    network: "Pi0Fast"
    embedded: Tensor
    """[B, L, C] images, text and the token that starts the answer, which all see each other."""
    mask: Tensor
    finish: Callable[[Tensor], Tensor]


class _Fast(Head):
    """Every token shapes the whole chunk, so their log-probability stands at its first entry.

    That action is always executed, and the other entries are 0.
    """

    def __init__(self, shape: tuple[int, int], temperature: float) -> None:
        super().__init__()
        self.shape, self.temperature = shape, temperature

    def _first(self, values: Tensor) -> Tensor:
        rest = (0, self.shape[1] - 1, 0, self.shape[0] - 1)
        return nn.functional.pad(values.sum(1)[:, None, None], rest)

    def sample(self, percept: Any, rng: Rng | None) -> tuple[Tensor, Tensor, Tensor]:
        network, mask = percept.network, percept.mask
        tokens = torch.full(
            (len(mask), network.sizes.max_decoding_steps), _NONE, device=mask.device
        )
        logprob, going = torch.zeros_like(tokens).float(), mask.new_ones(len(mask))
        hidden, cache = network.read(percept.embedded, mask, mask.shape[1], True)
        for place in range(tokens.shape[1]):
            log_p = (network.logits(hidden[:, -1]) / self.temperature).log_softmax(1)
            token = log_p.argmax(1) if rng is None else rng.categorical(log_p)
            tokens[:, place] = token.where(going, _NONE)
            logprob[:, place] = log_p.gather(1, token[:, None])[:, 0] * going
            if not (going := going & (token != network.end)).any():
                break
            mask = nn.functional.pad(mask, (0, 1), value=True)
            hidden, cache = network.read(network.embed(token[:, None]), mask, 0, cache)
        chunk = percept.finish(network.decode(tokens))[:, : self.shape[0]]
        return tokens, chunk, self._first(logprob)

    def _scored(self, percept: Any, tokens: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """Return each token's log-probability and entropy, and 0 after the end."""
        network, length = percept.network, percept.mask.shape[1]
        tokens = tokens[:, : int((tokens != _NONE).sum(1).max())]
        real, tokens = tokens != _NONE, tokens.clamp(min=0)
        embedded = torch.cat([percept.embedded, network.embed(tokens[:, :-1])], 1)
        hidden, _ = network.read(embedded, torch.cat([percept.mask, real[:, :-1]], 1), length, None)
        log_p = (network.logits(hidden[:, length - 1 :][real]) / temperature).log_softmax(1)
        chosen, zeros = log_p.gather(1, tokens[real][:, None]), torch.zeros_like(tokens).float()
        entropy = -(log_p.exp() * log_p).sum(1)
        return zeros.masked_scatter(real, chosen), zeros.masked_scatter(real, entropy)

    def score(self, percept: Percept, drawn: Tensor) -> tuple[Tensor, Tensor]:
        logprob, entropy = self._scored(percept, drawn, self.temperature)
        return self._first(logprob), self._first(entropy)

    def imitate(self, percept: Any, target: Tensor, rng: Rng) -> Tensor:
        require_no_conventions(percept.network.conventions)
        tokens = percept.network.encode(target)
        loss = -self._scored(percept, tokens, 1.0)[0].sum(1) / (tokens != _NONE).sum(1)
        return loss[:, None].expand(target.shape[:2])


class Pi0Fast(Lerobot):
    Config = Pi0FastConfig
    kind, types, extra = "pi0-fast", ("pi0_fast",), "pi"
    layers = ("SiglipEncoderLayer",)

    def _fitted(self, layout: Layout) -> Layout:
        self.require_remote_code(self.config, "the FAST tokenizer")
        return layout

    def _while_running(self) -> dict[str, Any]:
        return super()._while_running() | {"validate_action_token_prefix": False}

    def _exported(self) -> dict[str, Any]:
        """lerobot decodes a spectrum as `n_action_steps` actions, whatever it was trained on."""
        return {"n_action_steps": self.horizon}

    def _renamed(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """lerobot takes embeddings that the file lacks from the output layer."""
        named = {f"model.{k.removeprefix('model.')}": x for k, x in tensors.items()}
        start = "model.paligemma_with_expert.paligemma"
        if (output := named.get(f"{start}.lm_head.weight")) is not None:
            named.setdefault(f"{start}.model.language_model.embed_tokens.weight", output)
        return super()._renamed(named)

    @property
    def _paligemma(self) -> Any:
        return self.model.model.paligemma_with_expert.paligemma

    def _equip(self) -> None:
        self.horizon = self.sizes.chunk_size
        self.width = self._paligemma.lm_head.in_features + self.embodiment.state_size
        self.end = self.model._paligemma_tokenizer.convert_tokens_to_ids("|")
        self.head = _Fast((self.config.chunk, self.embodiment.action_size), self.config.temperature)

    @property
    def backbone(self) -> Any:
        """What sees the images. The language model writes the actions."""
        return nn.ModuleList(
            [self.adaptable().vision_tower, self.adaptable().multi_modal_projector]
        )

    def adaptable(self) -> Any:
        return self._paligemma.model

    def _encode(self, batch: Batch) -> Features:
        images, shown = self.model._preprocess_images(batch)
        seen = [self.model.model.paligemma_with_expert.embed_image(image) for image in images]
        masks = [mask[:, None].expand(x.shape[:2]) for mask, x in zip(shown, seen, strict=True)]
        start, words = self.model._paligemma_tokenizer.bos_token_id, "observation.language."
        masks.append(nn.functional.pad(batch[f"{words}attention_mask"], (0, 1), value=True))
        return {
            "seen": torch.cat(seen, 1).float(),
            "words": nn.functional.pad(batch[f"{words}tokens"], (0, 1), value=start),
            "mask": torch.cat(masks, 1),
        }

    def think(self, features: Features, obs: Observation) -> Percept:
        embedded = torch.cat([features["seen"], self.embed(features["words"])], 1)
        mask, state = features["mask"], obs["state"].float()
        return _Prompt(
            torch.cat([pooled(embedded, mask), state], 1),
            network=self,
            embedded=embedded,
            mask=mask,
            finish=self._finisher(state),
        )

    def embed(self, tokens: Tensor) -> Tensor:
        return self.model.model.paligemma_with_expert.embed_language_tokens(tokens)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._paligemma.lm_head(hidden).float()

    def read(self, embedded: Tensor, mask: Tensor, prompt: int, cache: Any) -> tuple[Tensor, Any]:
        """Run the language model on the last tokens of `mask` [B, L].

        Args:
            prompt: How many tokens at the start see each other. The others see what came before.
            cache: That of the tokens before these; `True` to begin one, or `None`.
        """
        places, count = torch.arange(mask.shape[1], device=mask.device), embedded.shape[1]
        allowed = mask[:, None] & ((places <= places[-count:, None]) | (places < prompt))
        masks = self.upstream("lerobot.policies.common.vla_utils").prepare_attention_masks_4d
        found = self.adaptable().language_model(
            inputs_embeds=embedded,
            attention_mask=masks(allowed, dtype=embedded.dtype),
            position_ids=(mask.cumsum(1) - 1)[:, -count:],
            past_key_values=None if cache is True else cache,
            use_cache=cache is not None,
        )
        return found.last_hidden_state, found.past_key_values

    def encode(self, chunk: Tensor) -> Tensor:
        """Return the answer for chunks [B, T, D], without the token that starts it."""
        step = next(step for step in self.pre.steps if hasattr(step, "action_tokenizer"))
        tokens, real, _ = step._tokenize_action(chunk.detach())
        return tokens.where(real, _NONE)[:, 1:]

    def decode(self, tokens: Tensor) -> Tensor:
        ended = tokens.where(tokens != _NONE, self.end).cpu()
        chunk = self.model.detokenize_actions(ended, self.horizon, self.embodiment.action_size)
        return chunk.to(tokens.device)
