"""Tiny real reward models."""

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from support.models import SIZES, VOCABULARY, tiny_tokenizer

TEMPLATE = "{% for message in messages %}<turn>{{ message.role }} says {{ message.content }}<end>{% endfor %}"


def save_classifier(folder, kind="llama", template=TEMPLATE, **changes):
    """Gives a function that scores messages by a plain pass."""
    settings = SIZES | {"vocab_size": VOCABULARY, "num_labels": 1, "initializer_range": 0.2, "pad_token_id": None}
    torch.manual_seed(1)
    module = AutoModelForSequenceClassification.from_config(AutoConfig.for_model(kind, **settings | changes)).eval()
    module.save_pretrained(folder)
    tokenizer = tiny_tokenizer(template)
    tokenizer.save_pretrained(folder)

    def plain_score(messages):
        if template:
            ids = tokenizer.apply_chat_template(messages, return_dict=False)
        else:
            ids = tokenizer.encode("\n\n".join(message["content"] for message in messages))
        return module(torch.tensor([ids])).logits.item()

    return plain_score
