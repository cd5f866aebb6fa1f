"""A running vLLM server as a teacher, which reports the log-probabilities of a prompt's own tokens."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ramet.errors import ConfigError, RequestFailed, Unreachable, describe
from ramet.ids import Ids
from ramet.records import Sample, TeacherScores, Turn
from ramet.runtime.coroutines import all_of
from ramet.runtime.http.client import Client

_CONNECTIONS = 64


class ServedTeacher:
    """`key` is its section of the config."""

    def __init__(self, key: str, base_url: str, model: str, api_key: str | None) -> None:
        self._key = key
        self._model = model
        self.vocabulary = 0
        self._client = Client(base_url.removesuffix("/v1"), key, token=api_key, connections=_CONNECTIONS)

    async def connect(self, tokenizer: Any) -> int:
        """Check that it tokenises as the student does, and return the most tokens that it can score at once."""
        ids = sorted(tokenizer.get_vocab().values())
        self.vocabulary = ids[-1] + 1
        text = tokenizer.decode(ids)
        body = {"model": self._model, "prompt": text, "add_special_tokens": False}
        try:
            found = (await self._client.post("/tokenize", body, attempts=3)).json()
            tokens, context = found["tokens"], found["max_model_len"]
        except (RequestFailed, LookupError, TypeError) as error:
            reason = f"needs a vLLM server that has the model {self._model!r}: {describe(error)}"
            raise ConfigError.at(f"{self._key}.base_url", reason) from error
        if tokens != tokenizer.encode(text, add_special_tokens=False, verbose=False):
            raise ConfigError.at(self._key, "has another tokenizer than the policy, so it cannot score its tokens")
        return int(context) - 1  # A request must leave room to sample a token.

    async def score(
        self, samples: Sequence[Sample], temperature: float, top_k: int | None, on_progress: Callable[[int], None]
    ) -> list[TeacherScores]:
        """The server reads no prefix cache for this, so a turn is sent only as a part of the last that extends it."""
        carriers = [_carriers(sample.turns) for sample in samples]
        found: dict[Ids, NDArray[np.float32]] = {}

        async def ask(ids: Ids) -> None:
            found[ids] = await self._logprobs(ids)
            on_progress(min(len(found), len(samples)))

        await all_of(map(ask, dict.fromkeys(ids for own in carriers for ids in own)))
        scores = []
        for sample, own in zip(samples, carriers, strict=True):
            pairs = zip(sample.turns, own, strict=True)
            parts = [found[ids][turn.num_prompt - 1 :][: turn.num_sampled] for turn, ids in pairs]
            scores.append(TeacherScores(np.concatenate(parts)))
        return scores

    async def close(self) -> None:
        await self._client.close()

    async def _logprobs(self, ids: Ids) -> NDArray[np.float32]:
        """Of each token after the first."""
        body = {"model": self._model, "prompt": ids, "max_tokens": 1, "temperature": 1.0, "prompt_logprobs": 0}
        answer = await self._client.post("/v1/completions", body, attempts=3)
        try:
            places = zip(ids[1:], answer.json()["choices"][0]["prompt_logprobs"][1:], strict=True)
            return np.array([float(place[str(token)]["logprob"]) for token, place in places], dtype=np.float32)
        except (LookupError, TypeError, ValueError) as error:
            raise Unreachable(f"{answer.where} gave no prompt_logprobs ({describe(error)})") from error


def _carriers(turns: Sequence[Turn]) -> list[Ids]:
    """For each turn, the longest sequence of the rollout that begins with it."""
    sequences = [turn.prompt_ids + turn.token_ids for turn in turns]
    for later, earlier in pairwise(reversed(range(len(turns)))):
        if sequences[later][: len(sequences[earlier])] == sequences[earlier]:
            sequences[earlier] = sequences[later]
    return sequences
