"""How prompts end, and what reaches the loss."""

import pytest
import torch

from ramet import RunError
from support.project import weights_in

RAW_ADVANTAGES = "grpo.adv_estimator={use_leave_one_out_baseline: false, normalize_rewards: false}"


@pytest.fixture
def scored(project):
    """Trains, in order, on rows that list their own rewards."""

    def train(rewards, *overrides, prompt="The same prompt"):
        project.use("def custom(answers, row):\n  return row['rewards']", "group_reward")
        project.write_rows("train.jsonl", [{"prompt": prompt, "rewards": group} for group in rewards])
        return project.train("data.shuffle=false", "grpo.max_num_steps=100", RAW_ADVANTAGES, *overrides)

    return train


def advantages(run):
    return [line["advantage"] for line in run.rollouts()]


def test_an_unscored_rollout_is_out_of_baseline_and_loss(scored):
    """Failure mode 9."""
    run = scored([[1, 0, None, 1], [None, 1, None, None]])
    assert advantages(run) == pytest.approx([1 / 3, -2 / 3, None, 1 / 3, None, None, None, None])
    assert run.outcomes() == ["trained", "failed"]
    assert run.ledger()[1]["reason"] == "1 of 4 rollouts were scored: the reward is None"
    assert (run.column("global_valid_seqs"), run.column("num_unscored_rollouts")) == ([3], [4])


def test_rows_with_one_prompt_stay_apart(scored):
    """Failure mode 12."""
    run = scored([[1] * 4, [0] * 4])
    assert advantages(run) == [0] * 8 and run.outcomes() == ["no_signal"] * 2


def test_siblings_with_different_prompts_stay_together(project):
    """Failure mode 12."""
    project.use(
        """
        import ramet

        class custom(ramet.Environment):
            async def rollout(self, episode):
                episode.messages[0]["content"] += f" in folder {episode.index}"
                await episode.generate()

            def score(self, episode):
                return episode.index % 2
        """,
        "type",
    )
    run = project.train(RAW_ADVANTAGES)
    assert len({tuple(line["turns"][0]["prompt_ids"]) for line in run.rollouts()}) == 24
    assert advantages(run) == [-0.5, 0.5] * 12


def test_a_lasting_lack_of_signal_is_explained_and_moves_no_weight(scored, project):
    """Failure mode 8."""
    run = scored([[0.7] * 4] * 18)
    assert run.column("step") == [1, 2, 3, 4, 5, 6] and run.column("no_signal_rate") == [1] * 6
    assert "WARNING No reward spread in main. In 15 of the 15 groups in steps 1 to 5" in run.log()
    assert "Their mean reward is 0.7." in run.log()
    assert torch.equal(run.weights(6), weights_in(project.model_dir))


def test_dynamic_sampling_replaces_whole_groups(scored):
    mixed, flat = [1, 0, 0, 0], [1] * 4
    run = scored([flat, mixed, mixed, mixed, flat, mixed], "grpo={use_dynamic_sampling: true, num_prompts_per_step: 2}")
    assert run.outcomes() == ["no_signal", "trained", "trained", "stale", "no_signal", "trained"]
    assert run.column("dynamic_sampling_num_gen_batches") == [2, 1] and run.column("global_valid_seqs") == [8, 4]
    assert (run.column("reward")[0], run.column("filtered_reward")[0]) == (7 / 16, 0.25)


def test_dynamic_sampling_has_a_limit(scored, project):
    """Failure mode 8."""
    with pytest.raises(RunError, match=r"found 0 of the 3 groups.*all rewards are equal"):
        scored([[0.7] * 4] * 20, "grpo={use_dynamic_sampling: true, dynamic_sampling_max_gen_batches: 2}")
    assert project.run.outcomes() == ["no_signal"] * 6


def test_overlong_rollouts_leave_the_loss_but_not_the_baseline(scored):
    run = scored([[0, 1, 2, 3]] * 3, "grpo.overlong_filtering=true", "policy.generation.max_new_tokens=100")
    lines = run.rollouts()
    truncated = sum(line["truncated"] for line in lines)
    assert 0 < truncated < 12 and run.column("num_masked_seqs_overlong") == [truncated]
    assert advantages(run) == [None if line["truncated"] else line["index"] - 1.5 for line in lines]
    assert run.column("global_valid_seqs") == [12 - truncated]


def test_rollouts_that_the_learner_disagrees_with_are_masked(scored):
    overrides = ["policy.precision=bfloat16", "grpo.seq_logprob_error_threshold=1.0000001"]
    run = scored([[0, 1, 2, 3]] * 3, *overrides, "policy.generation.max_new_tokens=60")
    masked = [line for line in run.rollouts() if line["masked"] == "logprob_error"]
    assert masked and run.column("global_valid_seqs") == [12 - len(masked)]


def test_a_prompt_beyond_the_context_is_skipped_and_the_rest_train(project):
    """Failure mode 7."""
    project.write_rows("train.jsonl", [{"prompt": "x" * length} for length in (5, 300, 5)])
    run = project.train("data.shuffle=false")
    assert run.outcomes() == ["trained", "skipped", "trained"] and run.column("prompts/skipped") == [1]
    assert "Row 1 of train.jsonl ended as skipped: the prompt has 308 tokens" in run.log()


def test_a_run_in_which_nothing_can_be_run_fails(scored):
    with pytest.raises(RunError, match="all 3 prompts failed or were skipped"):
        scored([[0, 1, 2, 3]] * 3, prompt="x" * 300)


def test_sustained_failure_ends_the_run_with_its_cause_and_a_checkpoint(scored, project):
    with pytest.raises(RunError, match=r"30 of the last 40 prompts failed.*a group of 4 got 1 rewards"):
        scored([[0, 1, 2, 3]] * 10 + [[1]] * 90, "grpo.num_prompts_per_step=10")
    assert project.run.outcomes() == ["trained"] * 10 + ["failed"] * 30 and project.run.checkpoints() == ["step_4"]


def test_a_reward_function_that_raises_leaves_its_traceback_in_the_log(project):
    project.use("def custom(answer, row):\n  return len(answer.encode()) / (row['id'] - 1)")
    run = project.train("data.shuffle=false", "env.main.on_error=unscored")
    assert run.outcomes()[1] == "failed" and 'custom.py", line 2' in run.log()
