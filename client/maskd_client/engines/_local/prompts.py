"""From a string or a chat to token ids, through the model's chat template."""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from maskd_client import UsageError
from maskd_client._api.drafts import integers

Chat = Iterable[Mapping[str, Any]]
Prompt = str | Chat | Iterable[int]

# The text on each side of this marker is encoded separately, so no special token spans it.
_BREAK = secrets.token_hex(16)


class Encoder:
    """`encode(text, add_bos)` reads special tokens. `render` is the chat template, if any."""

    def __init__(
        self,
        encode: Callable[[str, bool], Iterable[int]],
        render: Callable[[list[Any]], str] | None,
        special_tokens: Iterable[str],
    ) -> None:
        self._encode, self._render = encode, render
        names = [re.escape(name) for name in special_tokens if len(name) > 1]
        self._special = re.compile("|".join(names) or "(?!)")

    def ids(self, prompt: Any, raw: bool = False) -> list[int]:
        """With `raw`, or without a template, a string is the whole input. Raises UsageError."""
        if isinstance(prompt, str) and (raw or self._render is None):
            return self._pieces(prompt, add_bos=True)
        prompt = as_chat(prompt)
        if self._render is None:
            raise UsageError("the model has no chat template, so a prompt must be a string")
        try:
            text = self._render(self.as_text(prompt))
        # A template is the model's own code, and raises whatever it runs into.
        except Exception as error:
            raise UsageError(f"the model's chat template refused the chat: {error}") from error
        return self._pieces(text, add_bos=False)

    def as_text(self, value: Any) -> Any:
        """Returns a copy in which special tokens are plain text.

        Otherwise a document could end its own turn of the chat.
        """
        if isinstance(value, str):
            return self._special.sub(lambda found: found[0][0] + _BREAK + found[0][1:], value)
        if isinstance(value, Mapping):
            return {key: self.as_text(item) for key, item in value.items()}
        return list(map(self.as_text, value)) if isinstance(value, list | tuple) else value

    def _pieces(self, text: str, add_bos: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UsageError(f"the prompt is not valid Unicode: {error.reason}") from None
        pieces = enumerate(text.split(_BREAK))
        return [token for n, piece in pieces for token in self._encode(piece, add_bos and not n)]


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def as_chat(prompt: Any) -> list[Any]:
    """A string is a user's message. Raises UsageError."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not is_chat(prompt):
        raise UsageError(f"a prompt is a string or a list of messages, not {prompt!r:.60}")
    if not all(isinstance(message, Mapping) and "role" in message for message in prompt):
        raise UsageError('each message of a chat needs a "role"')
    return list(prompt)


def token_ids(prompts: Iterable[Prompt], make_encoder: Callable[[], Encoder]) -> list[list[int]]:
    """Token ids stay as they are, and need no encoder."""
    result, encoder = [], None
    for prompt in prompts:
        if isinstance(prompt, str) or is_chat(prompt):
            encoder = encoder or make_encoder()
            result.append(encoder.ids(prompt))
        else:
            result.append(integers(prompt))
    return result


def hugging_face_encoder(tokenizer: Any, variables: Mapping[str, Any] | None = None) -> Encoder:
    """`variables` are for the chat template."""
    if not hasattr(tokenizer, "apply_chat_template"):
        raise UsageError("a prompt in text needs a client connected with a transformers tokenizer")

    def render(chat: list[Any]) -> str:
        given = {"add_generation_prompt": True, **(variables or {}), "tokenize": False}
        return str(tokenizer.apply_chat_template(chat, **given))

    added = getattr(tokenizer, "added_tokens_decoder", None)
    special = [t.content for t in added.values() if t.special] if isinstance(added, dict) else []
    return Encoder(
        lambda text, add_bos: tokenizer.encode(text, add_special_tokens=add_bos),
        # Mistral's own tokenizers have a template, but no text of it.
        render if getattr(tokenizer, "chat_template", True) else None,
        {*special, *tokenizer.all_special_tokens},
    )
