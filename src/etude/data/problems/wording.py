"""Words a prompt for the model and for display."""

import re
from typing import Any

from etude.core.errors import InputError, suggest
from etude.data.problems.cells import MISSING, cell
from etude.data.problems.messages import IMAGE, Prompt, as_messages, parts_of, text_of

_FIELD = re.compile(r"(?<![\w{])\{([A-Za-z_][\w.]*)\}|(?<=\w)\{(prompt)\}")
_BAR = "[|\uff5c]"  # DeepSeek's markers have wide bars
_TEMPLATED = re.compile(
    rf"\s*(<s>|<bos>|<{_BAR}begin.of.\w+{_BAR}>)?\s*"
    rf"(<{_BAR}(im_start|im_system|im_user|start_header_id|user|User|system){_BAR}>"
    rf"|<start_of_turn>|\[INST\])|<{_BAR}begin.of.sentence{_BAR}>"
)


def template_fields(template: str | None) -> set[str]:
    return {match[1] or match[2] for match in _FIELD.finditer(template or "")}


def fill_template(template: str | None, prompt: Prompt, row: dict[str, Any]) -> Prompt:
    """Replace {column}. Other braces, as in \\boxed{} or JSON, stay as they are."""
    if template is None:
        return prompt
    if not template_fields(template):
        raise InputError("data.template leaves the problem out. Put {prompt} where it belongs.")
    messages = as_messages(prompt)
    last = last_user_turn(prompt)
    content = messages[last]["content"]

    def value(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if (found := text if name == "prompt" else cell(row, name)) is MISSING:
            raise InputError(
                f"data.template names the missing column '{name}'. {suggest(name, row)}"
            )
        return str(found)

    # Images that lead the message stay ahead of the template's words.
    text = re.sub(f"^({IMAGE})+", "", text_of(content)) if isinstance(content, list) else content
    filled = _FIELD.sub(value, template)
    if isinstance(content, str):
        return with_content(prompt, last, filled)
    ahead = text_of(content).count(IMAGE) - filled.count(IMAGE)
    return with_content(prompt, last, parts_of(IMAGE * ahead + filled))


def last_user_turn(prompt: Prompt) -> int:
    roles = [message["role"] for message in as_messages(prompt)]
    return max((i for i, role in enumerate(roles) if role == "user"), default=len(roles) - 1)


def with_content(prompt: Prompt, index: int, content: Any) -> Prompt:
    if isinstance(prompt, str):
        return content
    return [*prompt[:index], prompt[index] | {"content": content}, *prompt[index + 1 :]]


def for_model(prompt: Prompt, system_prompt: str | None, chat: bool) -> Prompt:
    """Add the system prompt. Return messages for a chat model, and plain text for any other."""
    messages = as_messages(prompt)
    if system_prompt and messages[0]["role"] != "system":
        plain = isinstance(messages[0]["content"], str)
        content = system_prompt if plain else [{"type": "text", "text": system_prompt}]
        messages = [{"role": "system", "content": content}, *messages]
    return messages if chat else as_text(messages)


def is_templated(prompt: Any) -> bool:
    """Say whether text starts with a chat template's marker, and so has been through one."""
    return isinstance(prompt, str) and bool(_TEMPLATED.match(prompt))


def as_text(prompt: Prompt) -> str:
    """Join the messages by blank lines, with <image> for each image."""
    return "\n\n".join(text_of(message["content"]) for message in as_messages(prompt))
