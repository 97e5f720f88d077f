"""A decoding loop of your own: one maskd step per forward pass."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import maskd
import maskd_client as mc

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMA = {
    "type": "object",
    "properties": {"capital_city": {"type": "string", "maxLength": 20}},
    "required": ["capital_city"],
}

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

with (
    maskd.private_daemon() as target,
    mc.connect(target, tokenizer=tokenizer, vocab_size=model.config.vocab_size) as client,
    torch.no_grad(),
):
    seq = client.open(client.compile(mc.JsonSchema(SCHEMA)))
    feed, cache = tokenizer.encode("The capital of France, as JSON: "), None
    while not seq.finished:
        step = client.step([seq], jump=True)  # sends, and returns at once
        [span] = step.forced()  # waits for the span only
        output = model(torch.tensor([feed + span]), cache=cache)  # the mask is computed meanwhile
        logits, cache = output.logits[:, -1], output.cache
        step.apply(logits)
        feed = [int(logits.argmax())]
        seq.accept(feed)
    if seq.error:
        raise seq.error
    print(tokenizer.decode(seq.tokens, skip_special_tokens=True))
