"""Strings and chats as token ids, by the chat template in the model's GGUF file."""

from typing import Any

from maskd_client import Client
from maskd_client.engines._local.prompts import Encoder, Prompt, token_ids


def prompt_ids(client: Client, llm: Any, prompt: Prompt) -> list[int]:
    return token_ids([prompt], lambda: _encoder(client, llm))[0]


def _encoder(client: Client, llm: Any) -> Encoder:
    from llama_cpp.llama_chat_format import Jinja2ChatFormatter

    def spelled(token: int) -> str:
        return client.vocabulary.tokens[token].decode(errors="replace") if token >= 0 else ""

    def render(chat: list[Any]) -> str:
        ends = {"eos_token": spelled(llm.token_eos()), "bos_token": spelled(llm.token_bos())}
        return str(Jinja2ChatFormatter(template=template, **ends)(messages=chat).prompt)

    template = llm.metadata.get("tokenizer.chat_template")
    return Encoder(
        lambda text, add_bos: llm.tokenize(text.encode(), add_bos=add_bos, special=True),
        render if template else None,
        map(spelled, client.vocabulary.special_tokens),
    )
