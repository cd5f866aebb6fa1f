"""Where a converted run behaves otherwise than NeMo RL's, and no setting changes that."""

from collections.abc import Iterator

from ramet.integrations.nemo_rl.draft import Draft

_IN_GRPO = (
    "A rollout that fails, or that its environment masks, stays out of the baseline, and does not end the run.",
    "A group is one drawn prompt, and not all rollouts with the same prompt tokens.",
    "Without a KL term, a step whose advantages are all 0 leaves the optimiser alone.",
    "An environment that holds a rollout for its timeout_s, by default 600 s, fails it.",
)

# By the key or the section that brings the difference about.
_WITH = {
    "grpo.max_trajectory_age_steps": "Weights are synced while sampling goes on, and the loss corrects for it.",
    "grpo.use_dynamic_sampling": "Dynamic sampling keeps whole groups, and at its limit trains on what it has.",
    "grpo.overlong_filtering": "A rollout counts as truncated by its finish reason, and not by its length.",
    "loss_fn.positive_example_nll_weight": "The NLL term is averaged over an update, and not over each micro-batch.",
    "shaping": (
        "Shaping holds at any staleness and in any environment, and reaches reward components. "
        "Validation reports raw rewards, and ranks checkpoints by them."
    ),
    "shaping.effort_levels": "Effort counts the tokens of all turns, and its bonus leaves a negative reward alone.",
    "shaping.reward_penalties": "A format penalty does not raise a negative reward to 0.",
    "shaping.reward_shaping.stop_properly_penalty_coef": "A truncated rollout keeps all of a negative reward.",
    "shaping.reward_shaping.overlong_buffer_penalty": (
        "DAPO's penalty counts the tokens of all turns, and stops at overlong_buffer_penalty."
    ),
    "shaping.invalid_tool_call_advantage": "A call of a tool that was not declared is an invalid call too.",
    "env.sft": (
        "A reply is trained with the token that ends its turn, and without its role's header. "
        "A row beyond policy.max_total_sequence_length is skipped."
    ),
    "env.vf": "A reward function of `verifiers` that raises leaves its rollout unscored, where the library gives 0.",
}


def differences(draft: Draft) -> Iterator[str]:
    yield from (text for key, text in _WITH.items() if draft.has(key))
    yield from draft.differences
    if draft.holds_out:
        yield "Other rows are held out than in NeMo RL, and those with the same prompt stay on one side."
    if draft.loop == "distillation":
        yield "The KL is over the teacher's top k tokens and one bucket for the rest, which NeMo RL leaves out."
    if draft.has_teacher:
        yield "The teacher is not sharded. It is loaded whole on policy.device, or on the teacher's own device."
    if draft.loop == "grpo":
        yield from _IN_GRPO
    yield "A seed gives another order of rows and other samples, and NeMo RL's checkpoints are not resumed."
