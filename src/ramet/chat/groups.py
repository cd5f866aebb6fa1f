"""Finds the group of a rollout that comes from outside, without one of Ramet's group ids."""

import hashlib
import json
from collections.abc import Hashable

from ramet.errors import BadInput
from ramet.records import Row

# Only the keys that rescoring reads from a saved rollout. The rest of Gym's are in `integrations/gym`.
TASK_INDEX = "_ng_task_index"
GROUP_ID = "_ng_group_id"
GROUP_ATTEMPT = "_ng_group_attempt"
OPPONENT = "_ramet_opponent"


def prompt_key(row: Row) -> str:
    """As Gym makes it, except that a null `prompt_id` is no id."""
    principle = row.get("principle")
    request = row.get("responses_create_params")
    if row.get("prompt_id") is not None:
        return str(row["prompt_id"]) if principle is None else f"{row['prompt_id']}::{principle}"
    conversation = request.get("input") if isinstance(request, dict) else row.get("prompt") or row.get("messages")
    if conversation is None:
        raise BadInput("it has neither a prompt_id nor a prompt, so its group cannot be told")
    text = json.dumps({"input": conversation, "principle": principle}, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def group_key(row: Row) -> Hashable:
    """An id or an index that the caller gives keeps two tasks with one prompt apart."""
    if row.get(GROUP_ID) is not None:
        return str(row[GROUP_ID]), str(row.get(GROUP_ATTEMPT) or 0)
    return str(row.get(TASK_INDEX)), prompt_key(row)
