"""A `transformers` causal language model as a policy whose actions are tokens."""

import copy
import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from etude.core.batch import Batch
from etude.core.errors import InputError, first_line
from etude.core.interfaces import Outputs, Policy
from etude.policies import lora
from etude.policies.attention import enable_layouts, hidden_states
from etude.policies.linear import use_fast_linear
from etude.policies.logits import score_tokens
from etude.policies.packing import Tokens, Tree
from etude.policies.padded import final_states, logits_of, padded
from etude.policies.passage import Passage
from etude.policies.vision import Album, Images, Sight

Messages = list[dict[str, Any]]
_LOGITS_AT_ONCE = 2**25  # 128 MB of float32


class LanguagePolicy(Policy):
    """Scores completions, with the prompt and the images of a group computed once.

    Attributes:
        shared_up_to: Longer sequences than this take the model's ordinary, padded path.
        sight: How a vision-language model takes images.
        respond: Generates text for `predict`. The run supplies it, as it owns the engine.
    """

    traceable = False
    sight: Sight | None = None
    lora_rank = 0
    respond: Callable[[Any, bool], str]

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

    def see_with(self, sight: Sight) -> None:
        if not self.shared_up_to:
            raise InputError(
                "This vision-language model attends in a way that Etude can't lay images out for. "
                "Use a published Qwen2.5-VL or Qwen3-VL configuration."
            )
        self.sight, self.max_length = sight, int(min(self.max_length or 2**62, self.shared_up_to))

    @property
    def image_token(self) -> int | None:
        return self.sight.token if self.sight else None

    def render(self, messages: Messages, *, reply: bool = True) -> str:
        """Apply the chat template. The first message may list `tools`.

        Args:
            reply: Whether to open the assistant's next turn.
        """
        first = dict(messages[0])
        tools = first.pop("tools", None)
        try:
            text: str = self.tokenizer.apply_chat_template(
                [first, *messages[1:]], tools, add_generation_prompt=reply, tokenize=False
            )
        except Exception as error:  # a template raises whatever its author chose
            raise InputError(
                f"the model's chat template refuses these messages ({first_line(error)}). Change "
                "them, or data.system_prompt."
            ) from None
        return text

    def encode(self, prompt: str | Messages) -> list[int]:
        """Tokenise plain text as it is, or messages through the chat template."""
        if isinstance(prompt, str):
            tokens: list[int] = self.tokenizer(prompt, verbose=False)["input_ids"]
            doubled = tokens[:2] == [self.tokenizer.bos_token_id] * 2  # text that brings its own
            return tokens[1:] if doubled else tokens
        text = self.render(prompt)
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def decode(self, tokens: Tokens) -> str:
        spoken = tokens[:-1] if tokens and tokens[-1] in self.stop_tokens else tokens
        return str(self.tokenizer.decode(spoken, skip_special_tokens=True))

    def evaluate(self, obs: Any, action: Tensor) -> Outputs:
        """Return [B, T] `logprob` and `entropy`, which are 0 beyond each completion's length."""
        passage = Passage(obs, action)
        states, places, separable = self.states(passage)
        head: Callable[[Tensor], Tensor] = functools.partial(logits_of, self.model)
        if not separable:  # it does something else to its logits, and so must make them all
            inputs = padded(passage.sequences, action.device)
            states, head = self.model(**inputs).logits.flatten(0, 1), nn.Identity()
        return self.scores(passage, states, places, head)

    def scores(
        self, passage: Passage, states: Tensor, places: Tensor, head: Callable[[Tensor], Tensor]
    ) -> Outputs:
        """Score the targets, each by the logits that `head` makes of its place in `states`."""
        pairs = torch.stack([places, passage.targets])
        (wanted, targets), copies = pairs.unique(dim=1, return_inverse=True)
        states = states.index_select(0, wanted)
        size = max(1, _LOGITS_AT_ONCE // self.model.get_output_embeddings().weight.shape[0])
        sizes = [n for n in (len(states) % size, *[size] * (len(states) // size)) if n]

        def score(states: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            return score_tokens(head(states), targets, self.temperature)

        # Only the last chunk's logits are kept for the backward pass; the others are recomputed.
        *early, final = zip(states.split(sizes), targets.split(sizes), strict=True)
        parts = [checkpoint(score, *chunk, use_reentrant=False) for chunk in early]
        columns = zip(*parts, score(*final), strict=True)
        logprob, entropy = (torch.cat(part).index_select(0, copies) for part in columns)
        return {"logprob": passage.spread(logprob), "entropy": passage.spread(entropy)}

    def states(self, passage: Passage) -> tuple[Tensor, Tensor, bool]:
        """Return what the output layer reads, and which row of that predicts each target.

        The third value says whether `logits_of` turns it into the model's logits.
        """
        if max(map(len, passage.sequences)) <= self.shared_up_to:
            tree, inputs = self.lay_out(passage.sequences, passage.starts, passage.images)
            return hidden_states(self.model, tree, inputs), passage.places(tree.paths), True
        inputs = padded(passage.sequences, passage.targets.device)
        states, separable = final_states(self.model, inputs)
        width = states.shape[1]
        paths = [range(i * width, i * width + len(s)) for i, s in enumerate(passage.sequences)]
        return states.flatten(0, 1), passage.places(paths), separable

    def lay_out(
        self, sequences: Sequence[Tokens], starts: Sequence[int], images: Sequence[Images]
    ) -> tuple[Tree, dict[str, Any]]:
        """Return the tree of sequences whose prompts end at `starts`, and what its images add."""
        device = self.model.get_input_embeddings().weight.device
        tree, album = self.tree(sequences, starts, images, device)
        return tree, album.inputs(self.model.base_model, tree) if album else {}

    def tree(
        self,
        sequences: Sequence[Tokens],
        starts: Sequence[int],
        images: Sequence[Images],
        device: torch.device,
    ) -> tuple[Tree, Album | None]:
        album = Album(self.sight, sequences, images) if self.sight else None
        rows = list(zip(album.sequences if album else sequences, starts, strict=True))
        return Tree([row[:n] for row, n in rows], [row[n:] for row, n in rows], device), album

    def predict(self, obs: Any, *, deterministic: bool = True) -> str:
        """Return the reply to text, to chat messages or to a row, prompted as in training."""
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

    def shards(self) -> list[nn.Module]:
        """Leave the vision tower out, as a rank without images would not gather it."""
        tower = set(self.model.base_model.visual.modules()) if self.sight else set()
        return [block for block in self.blocks() if block not in tower]

    def add_lora(self, rank: int, alpha: float | None = None, targets: Sequence[str] = ()) -> None:
        """Freeze the model, and adapt `targets` or every linear layer of its language blocks."""
        tied = self.model.get_output_embeddings().weight is self.model.get_input_embeddings().weight
        head = self.model.get_output_embeddings()
        lora.add_adapters(self.model, rank, alpha, targets, () if targets else self.shards())
        if tied and self.model.get_output_embeddings() is not head:
            raise InputError(
                "policy.lora_targets names the output layer, whose weights are also this model's "
                "embeddings, so its adapter could never be merged. Leave it out."
            )
        self.lora_rank = rank

    def merge_lora(self) -> None:
        """Put the adapter, if there is one, into the weights, which all train again."""
        if self.lora_rank:
            lora.fold_in(self.model)
            self.lora_rank = 0

    def twin(self) -> "LanguagePolicy":
        """Return a copy that shares the frozen weights."""
        # A weight without values is yet to be sharded, which each model does for itself.
        frozen = (p for p in self.parameters() if not (p.requires_grad or p.is_meta))
        return copy.deepcopy(self, {id(part): part for part in (*frozen, self.tokenizer)})

    def reference(self) -> "LanguagePolicy":
        twin = self.twin()
        lora.switch_off(twin.model)
        return twin

    def save(self, folder: Path, *, adapted: bool = True) -> None:
        """Write a plain `transformers` folder, with any adapter merged in or left out."""
        plain = lora.plain_weights(self.model, adapted) if self.lora_rank else None
        self.model.save_pretrained(folder, state_dict=plain)
        self.tokenizer.save_pretrained(folder)
        if self.sight:
            self.sight.processor.save_pretrained(folder)

    def save_base(self, folder: Path) -> None:
        self.save(folder, adapted=False)

    def save_adapter(self, folder: Path) -> None:
        lora.save_adapter(self.model, folder)
