"""A tiny chat model that can spell anything, and an engine whose replies a test writes."""

import contextlib
import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from etude.agents.config import AgentConfig
from etude.agents.runner import Runner
from etude.agents.stage import Stage
from etude.core.devices import Runtime
from etude.data.prompts import DataConfig, Problem
from etude.engines.builtin import BuiltinEngine
from etude.engines.interface import Completion, Engine, Pending, SamplingConfig
from etude.policies.language import LanguagePolicy
from etude.sources.language.agents import AgentAnswerer
from etude.sources.language.posing import Poser
from support.language import USUAL

OPEN = "{% if add_generation_prompt %}[assistant]{% endif %}"
PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<end>\n{% endfor %}" + OPEN
NATIVE = (
    "{% for tool in tools or [] %}({{ tool.function.name }}){% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<end>\n{% endfor %}"
) + OPEN


def chat_policy(template=PLAIN):
    """Its tokens are bytes and a few pairs, so tokenising a sample's text gives other tokens."""
    pairs = [("a", "b"), ("t", "o"), ("e", "r"), (">", "!")]
    symbols = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, pairs)]
    core = Tokenizer(models.BPE({s: i for i, s in enumerate(symbols)}, pairs))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", chat_template=template
    )
    torch.manual_seed(0)
    settings = USUAL | {"eos_token_id": 0, "bos_token_id": None, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model("llama", vocab_size=len(symbols), **settings)
    return LanguagePolicy(transformers.AutoModelForCausalLM.from_config(config), tokenizer)


class Watched(BuiltinEngine):
    def __init__(self, policy):
        super().__init__(policy, Runtime())
        self.answered = []

    def submit(self, requests, config):
        pending = super().submit(requests, config)
        self.answered += zip(requests, pending, strict=True)
        return pending


class Scripted(Engine):
    """Replies with `script(text so far)`, one byte at a time, which no tokeniser would do."""

    def __init__(self, policy, script):
        self.tokenizer, self.script = policy.tokenizer, script

    def submit(self, requests, config):
        (request,), pending, tokens = requests, Pending(), []
        for character in self.script(self.tokenizer.decode(request.prompt)):
            tokens += self.tokenizer.encode(character)
            if request.ends and request.ends(tokens):
                break
        else:
            tokens.append(0)
        kept = tokens[: config.max_new_tokens]
        pending.set_result(Completion(kept, [-1.0] * len(kept), kept == tokens))
        return [pending]

    def abort(self, pending):
        pass


@contextlib.contextmanager
def staged(policy, engine, agent=None, **keys):
    with contextlib.closing(Stage(AgentConfig(**keys), agent)) as stage:
        yield AgentAnswerer(Runner(stage, policy, engine), Poser(policy, DataConfig()), None)


def answer(answerer, prompts=("hi",), **sampling):
    posed = [answerer.poser.prompt(Problem("row", text, {"prompt": text})) for text in prompts]
    with answerer.engine.turn():
        return answerer(posed, torch.arange(len(posed)).numpy(), SamplingConfig(**sampling))


def play(script, agent=None, template=PLAIN, prompts=("hi",), sampling=None, **keys):
    """Return the attempts, and the first one's threads with what was sampled in «»."""
    policy = chat_policy(template)
    with staged(policy, Scripted(policy, script), agent, **keys) as answerer:
        attempts = answer(answerer, prompts, **sampling or {})
    return attempts, [marked(policy, thread) for thread in attempts[0].trace.threads]


def marked(policy, thread):
    pieces = map(policy.tokenizer.decode, ([token] for token in thread.tokens))
    pairs = zip(pieces, thread.logprobs, strict=True)
    return "".join(text if x is None else f"«{text}»" for text, x in pairs).replace("»«", "")


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def in_turn(*replies):
    return lambda text: replies[min(text.count("[assistant]"), len(replies)) - 1]


async def twice(episode):
    """Two turns in one thread, and a sub-agent's beside them."""
    messages = episode.messages
    messages.append(first := await episode.chat(messages))
    aside = await episode.spawn().chat([{"role": "user", "content": "and?"}])
    last = await episode.chat([*messages, {"role": "user", "content": aside["content"] + "7?"}])
    return first["content"] + aside["content"] + last["content"]
