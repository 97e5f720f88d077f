import pytest
from tool_templates import TEMPLATES
from tool_templates.tokenizer import small_tokenizer

import maskd_client as mc


@pytest.fixture(scope="session")
def marked(daemon):
    """A client with a token per byte and every format's special tokens, and its check of a text."""
    special = sorted({token for template in TEMPLATES for token in template.special_tokens.split()})
    tokenizer, vocabulary = small_tokenizer(special)
    with mc.connect(daemon.target, vocabulary, state_cache_bytes=0) as client:
        yield Marked(client, tokenizer)


class Marked:
    def __init__(self, client, tokenizer):
        self.client, self.tokenizer, self.compile = client, tokenizer, client.compile

    def error(self, grammar, text):
        with self.client.open(grammar) as seq:
            try:
                seq.accept([*self.tokenizer.encode(text).ids, *self.client.stop_tokens])
            except mc.TokenRejected as error:
                return error
            assert seq.finished
            return seq.error

    def passing(self, grammar, texts):
        return [text for text in texts if self.error(grammar, text) is None]


@pytest.fixture(params=["llguidance", pytest.param("xgrammar", marks=pytest.mark.slow)])
def backend(request):
    """xgrammar takes seconds over text that keeps clear of markers."""
    return request.param
