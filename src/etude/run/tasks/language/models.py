"""Opens a language policy from wherever it is stored, and writes it into a model folder."""

from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file, save_file

from etude.core import store
from etude.core.errors import InputError
from etude.policies.language import LanguagePolicy
from etude.policies.pretrained import load_pretrained
from etude.run.stored import Stored, open_stored

ADAPTER, ADAPTER_MANIFEST, ADAPTER_FORMAT = "adapter", "adapter.json", 1
_OWN_WEIGHTS = "policy.safetensors"  # what a subclass adds beside the model


@dataclass(frozen=True)
class Opener:
    cls: type[LanguagePolicy]
    temperature: float
    max_pixels: int | None
    weights: bool = True

    def plain(self, name: str) -> LanguagePolicy:
        """Return the policy of a hub name, a folder or a run, with any adapter merged in."""
        policy = self.stored(stored) if (stored := open_stored(name)) else self._read(name)
        policy.merge_lora()
        return policy

    def stored(self, stored: Stored) -> LanguagePolicy:
        """A checkpoint's weights are laid over the model that its run started from."""
        if "data" not in stored.card["recipe"] or "embodiment" in stored.card:
            raise InputError(f"{stored.folder} holds a control policy. Give a language model.")
        tensors, keys = stored.trained_weights, stored.card["recipe"]["policy"]
        if tensors is None:
            policy, own = self._read(str(stored.folder)), stored.folder / _OWN_WEIGHTS
            tensors = load_file(own) if own.exists() else {}
        else:
            policy = self.plain(keys["model"])
            if keys.get("lora") and self.weights:
                policy.add_lora(keys["lora"], keys["lora_alpha"], keys["lora_targets"])
        if self.weights:
            trained = {name: x for name, x in store.weights(policy).items() if name in tensors}
            store.copy_weights(trained, tensors, "The checkpoint")
        return policy

    def _read(self, name: str) -> LanguagePolicy:
        model, tokenizer, sight = load_pretrained(
            name, weights=self.weights, max_pixels=self.max_pixels
        )
        policy = self.cls(model, tokenizer, self.temperature)
        if sight:
            policy.see_with(sight)
        return policy


def save_whole(policy: LanguagePolicy, folder: Path) -> None:
    policy.save(folder)
    if own := {k: v for k, v in store.weights(policy).items() if not k.startswith("model.")}:
        save_file({name: x.cpu().contiguous() for name, x in own.items()}, folder / _OWN_WEIGHTS)


def save(policy: LanguagePolicy, folder: Path) -> None:
    """The adapter goes into a folder of its own, or transformers would apply it a second time."""
    save_whole(policy, folder)
    if policy.lora_rank:
        policy.save_adapter(adapter := folder / ADAPTER)
        store.write_manifest(adapter / ADAPTER_MANIFEST, ADAPTER_FORMAT, adapter.iterdir())


def require_same_tokens(student: LanguagePolicy, teacher: LanguagePolicy, name: str) -> None:
    """Refuse a teacher that would read the student's tokens as other text."""
    policies = student, teacher
    sizes = [p.model.get_output_embeddings().weight.shape[0] for p in policies]
    words = student.tokenizer.get_vocab().items() <= teacher.tokenizer.get_vocab().items()
    if not words or sizes[0] > sizes[1]:
        raise InputError(
            f"{name} has another vocabulary than the policy, so it can't score its tokens. "
            "Choose a teacher of the same family."
        )
    grids = [p.sight and (p.sight.processor.patch_size, p.sight.merge) for p in policies]
    if student.sight and grids[0] != grids[1]:
        raise InputError(f"{name} does not see images as the policy does. Choose one that does.")
    teacher.sight = student.sight or teacher.sight
