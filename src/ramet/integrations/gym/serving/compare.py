"""`/compare`: a whole group in one request, in the form of Gym's `genrm_compare`."""

from typing import Any

from aiohttp import web

from ramet.chat.messages import messages_of
from ramet.errors import BadInput
from ramet.integrations.gym.rollouts import gym_replies
from ramet.judges.attached import Judge
from ramet.judges.base import Response
from ramet.runtime.http.server import HttpError, body_of, reply

_MAX_RESPONSES = 1024


async def compare(judge: Judge, request: web.Request) -> web.Response:
    """A response that is left without a comparison gets null. If all are, the reply is 503."""
    body = await body_of(request)
    conversation = messages_of(body.get("conversation_history"), "conversation_history")
    objects = body.get("response_objs")
    reference = str(body["reference"]) if body.get("reference") else None
    if not isinstance(objects, list) or len(objects) > _MAX_RESPONSES:
        raise BadInput(f"response_objs should be a list of at most {_MAX_RESPONSES} responses")
    responses = [Response._of(gym_replies({"response": each})) for each in objects]
    result: dict[str, Any] = {"rewards": [], "comparison_results": None, "metrics": None}
    if responses:
        found = await judge.compare(conversation, responses, body.get("principle"), reference)
        if all(reward is None for reward in found.rewards):
            raise HttpError(503, f"the judge {judge.name} scored no response: {found.error or 'it has no verdict'}")
        result["rewards"] = found.rewards
        if len(responses) > 1:
            result |= {"comparison_results": found.verdicts, "metrics": found.metrics, "error": found.error}
    return reply(result)
