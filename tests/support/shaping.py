"""Scored rollouts of a given size."""

from ramet.records import Completion, Prompt, Reply, Score, Shaped, Task, Turn
from ramet.rewards.group import Group, ScoredRollout


def rollout(score, *lengths, answer="Answer", reasoning=None, truncated=False, ids=None):
    """With one turn for each of the lengths, or with one turn of these prompt and sampled `ids`."""
    message = {"role": "assistant", "content": answer} | ({"reasoning_content": reasoning} if reasoning else {})
    turns = [ids] if ids else [([5], [7] * length) for length in lengths]
    replies = tuple(Reply(message, Turn(*map(tuple, turn), (), (), "end_token")) for turn in turns)
    score = score if isinstance(score, Score) else Score(score)
    return Completion((message,), replies, score, "length" if truncated else "completed")


def group_of(scores):
    rollouts = [ScoredRollout(rollout(score, 1), Shaped(score.reward, score.components)) for score in scores]
    return Group(Task("group", "main", Prompt(()), {}), tuple(rollouts))
