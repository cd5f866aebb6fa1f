"""A `transformers` sequence classifier as a reward model. A score is that of a plain pass over its conversation."""

from collections.abc import Sequence
from itertools import count
from typing import TypeAlias

import torch
from transformers import AutoModelForSequenceClassification

from ramet.chat.format import ChatFormat
from ramet.errors import BadInput, ConfigError, describe
from ramet.model.loading import load_context_length, load_tokenizer, load_whole, pick_device, precision_of
from ramet.model.settings import RewardModelSettings
from ramet.records import Message, Prompt

Conversation: TypeAlias = Sequence[Message]


class Classifier:
    def __init__(self, settings: RewardModelSettings) -> None:
        name, device = settings.model_name, pick_device(settings)
        dtype = getattr(torch, precision_of(settings, device))
        self._tokenizer = load_tokenizer(name)
        self._module = load_whole(name, dtype, AutoModelForSequenceClassification).to(device)
        if self._module.config.num_labels != 1:
            raise ConfigError(f"has {self._module.config.num_labels} labels, and a reward model has one")
        self._config = self._module.config.get_text_config()
        self._config.use_cache = False
        self._own_pad = getattr(self._config, "pad_token_id", None)
        self._chat = ChatFormat(self._tokenizer, templated=True) if self._tokenizer.chat_template else None
        self._limit = min(filter(None, [load_context_length(name), self._tokenizer.model_max_length]))
        self._batch_tokens = settings.max_batch_tokens if self._ignores_padding(dtype) else 1

    def __call__(self, conversations: Sequence[Conversation]) -> list[float | Exception]:
        """The order of the conversations does not change the batches, and equal ones get equal scores."""
        encoded = list(map(self._encode, conversations))
        distinct = sorted({ids for ids in encoded if isinstance(ids, tuple)}, key=lambda ids: (len(ids), ids))
        scores: dict[tuple[int, ...], float] = {}
        while distinct:
            size = max(1, self._batch_tokens // len(distinct[-1]))
            distinct, batch = distinct[:-size], distinct[-size:]
            scores.update(zip(batch, self._forward(batch), strict=True))
        return [scores[ids] if isinstance(ids, tuple) else ids for ids in encoded]

    def _encode(self, conversation: Conversation) -> tuple[int, ...] | Exception:
        """As for a judge, only the final text of a reply counts."""
        messages = [{key: each[key] for key in each if key != "reasoning_content"} for each in conversation]
        try:
            if self._chat:
                ids = self._chat.encode(self._chat.text(Prompt(tuple(messages)), for_reply=False))
            else:
                text = "\n\n".join(each.get("content") or "" for each in messages)
                ids = tuple(self._tokenizer.encode(text, verbose=False))
        except Exception as error:
            return BadInput(f"the reward model's chat template raised {describe(error)}")
        if len(ids) > self._limit:
            return BadInput(f"the conversation has {len(ids)} tokens, and the reward model takes {self._limit}")
        return ids

    @torch.inference_mode()
    def _forward(self, batch: Sequence[tuple[int, ...]]) -> list[float]:
        pad = self._own_pad
        if pad is None:
            # A decoder is read at its last token that is not padding, so that must be none that ends a conversation.
            ends = {ids[-1] for ids in batch}
            pad = self._config.pad_token_id = next(token for token in count() if token not in ends)
        width, device = max(map(len, batch)), self._module.device
        padded = torch.tensor([[*ids, *[pad] * (width - len(ids))] for ids in batch], device=device)
        mask = torch.tensor([[1] * len(ids) + [0] * (width - len(ids)) for ids in batch], device=device)
        return list(self._module(input_ids=padded, attention_mask=mask).logits[:, 0].float().tolist())

    def _ignores_padding(self, dtype: torch.dtype) -> bool:
        short = tuple(self._tokenizer.encode("A trial."))
        (alone,), (padded, _) = self._forward([short]), self._forward([short, short * 3])
        return abs(padded - alone) <= (1e-4 if dtype == torch.float32 else 0.05) * max(1.0, abs(alone))
