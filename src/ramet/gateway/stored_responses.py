"""The state behind the Responses API's `previous_response_id` and `item_reference`."""

import math
from collections import OrderedDict
from dataclasses import dataclass, replace
from typing import Any

from ramet.chat.messages import messages_of, num_common, token_fields, without_token_fields
from ramet.gateway.callers import Body
from ramet.records import Message, Turn
from ramet.runtime.encoding import dumps
from ramet.runtime.http.server import HttpError

_BYTES_PER_TOKEN = 4
_KEPT = "Only responses that were sampled without `store: false` are kept: until their rollout ends, or the latest ones"


@dataclass(frozen=True, slots=True)
class _Stored:
    """`messages` are the whole conversation before the `output`, without the request's `instructions`."""

    messages: tuple[Message, ...]
    output: list[Body]
    turn: Turn
    size: int

    @property
    def items(self) -> list[Body]:
        """With the token fields, by which a caller outside a rollout keeps exact tokens."""
        return [*self.output[:-1], self.output[-1] | token_fields(self.turn)]


class StoredResponses:
    """Beyond `max_bytes`, those that were used longest ago are dropped."""

    def __init__(self, max_bytes: float = math.inf) -> None:
        self._max_bytes = max_bytes
        self._size = 0
        self._responses: OrderedDict[str, _Stored] = OrderedDict()
        self._owners: dict[str, str] = {}
        """The response of each output item, by their ids."""
        self._latest: tuple[Message, ...] = ()

    def whole_input(self, request: Body) -> Any:
        """The request's `input`, with all that it only refers to."""
        given = request.get("input")
        if isinstance(given, list):
            given = [self._item(each.get("id")) if _is_reference(each) else each for each in given]
        previous = request.get("previous_response_id")
        if previous is None:
            return given
        if str(previous) not in self._responses:
            complaint = f"previous_response_id {previous!r:.60} names no stored response. {_KEPT}"
            raise HttpError(400, complaint, "previous_response_not_found")
        stored = self._used(previous)
        added = (given or []) if isinstance(given, list | None) else messages_of(given, "input")
        return [*stored.messages, *stored.items, *added]

    def add(self, response: Body, whole_input: Any, turn: Turn) -> None:
        messages = tuple(map(without_token_fields, messages_of(whole_input, "input")))
        # Most agents send the whole conversation each time, and its copies would grow with the square of the turns.
        kept = num_common(self._latest, messages)
        self._latest = self._latest[:kept] + messages[kept:]
        output = list(map(without_token_fields, response["output"]))
        size = len(dumps((messages, output))) + _BYTES_PER_TOKEN * (turn.num_prompt + turn.num_sampled)
        self._responses[response["id"]] = _Stored(self._latest, output, replace(turn, routes=()), size)
        self._owners |= {item["id"]: response["id"] for item in output}
        self._size += size
        while self._size > self._max_bytes:
            _, dropped = self._responses.popitem(last=False)
            self._size -= dropped.size
            for item in dropped.output:
                del self._owners[item["id"]]

    def _item(self, item_id: object) -> Body:
        if str(item_id) not in self._owners:
            raise HttpError(400, f"the item_reference {item_id!r:.60} names no output of a stored response. {_KEPT}")
        return next(item for item in self._used(self._owners[str(item_id)]).items if item["id"] == item_id)

    def _used(self, response_id: str) -> _Stored:
        self._responses.move_to_end(response_id)
        return self._responses[response_id]


def _is_reference(item: Any) -> bool:
    """Its type may be left out."""
    return isinstance(item, dict) and (item.get("type") == "item_reference" or item.keys() == {"id"})
