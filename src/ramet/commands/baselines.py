"""Finds an earlier run's rollouts to compare with, and makes sure that they were graded by the same rules."""

import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from ramet.envs.builtin.settings import BUILT_IN
from ramet.errors import ConfigError
from ramet.evaluation.rescoring import Rescorer
from ramet.integrations.gym.rollouts import gym_replies, verdict
from ramet.integrations.gym.settings import RUN_KEYS
from ramet.records import FORMAT_VERSION
from ramet.redaction import MASK
from ramet.runs.folder import RunFolder, step_of
from ramet.runs.saved_rollouts import read_lines
from ramet.runs.setups import Setup, setup_at
from ramet.runtime.encoding import dumps
from ramet.session.fingerprints import file_fingerprint, judge_key, named_files, reward_model_key, setup_of
from ramet.session.manager import build_manager
from ramet.session.session import Session

_WHERE = "|".join([*RUN_KEYS, "ray_head_node_address", "placement_strategy", r"shards\.\d+\.(replicas|actor_.pus)"])
PLACEMENT = re.compile(rf"env\.nemo_gym\.({_WHERE})(\.\d+)?")
"""The keys that only say where Gym's servers run."""

# How long or where a rollout is graded may differ, and so may how it is played. Comparing the latter is the point.
_NO_RULE = re.compile(
    r".*[._](timeout_s|max_concurrency|max_connections|num_processes|sandbox|server|device|base_url|api_key)"
    r"|env\..*\.(max_total_sequence_length|max_rollout_turns|chat_template_kwargs|use_chat_template|system_prompt)"
)


async def earlier_rollouts(session: Session, folder: RunFolder) -> Path:
    """The folder's last validation."""
    rollouts = max(folder.path.glob("rollouts/validation_*.jsonl"), key=step_of, default=None)
    step = step_of(rollouts) if rollouts else None
    finished = {line["step"] for line in folder.read_metrics() if line["split"] == "validation"}
    if rollouts is None or step is None or step not in finished:
        raise ConfigError(f"eval.baseline: the run in {folder.path} holds no finished validation")
    if session.config.eval.allow_other_rules:
        return rollouts
    setup = _with_fingerprints(setup_at(folder.setups(), step), folder)
    changed = list(_other_rules(session, setup))
    if not changed and setup.config["format_version"] < FORMAT_VERSION:
        changed = await _changed_graders(session, rollouts)
    if changed:
        raise ConfigError(
            f"eval.baseline: {folder.path} was graded by other rules, as {', '.join(changed[:5])} changed since. "
            "Name its model as the baseline, to grade both alike, or set eval.allow_other_rules"
        )
    return rollouts


async def _changed_graders(session: Session, rollouts: Path) -> list[str]:
    """The built-in ones that pay otherwise than an earlier release did. A judge need not agree even with itself."""
    named = session.config.env.named
    tried = {name for name, each in named.items() if each.type in BUILT_IN and not each.args.get("judge")}
    lines = [line for _, _, line in read_lines(rollouts) if line["env"] in tried and line["raw_reward"] is not None]
    if session.config.judges or not lines:
        return []
    async with AsyncExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (scratch / "before").write_bytes(b"\n".join(map(dumps, lines)))
        rescorer = Rescorer(build_manager(session, None, stack), session.names, session.tables, gym_replies, verdict)
        await rescorer.run(scratch / "before", scratch / "now")
        pairs = zip(lines, (line for _, _, line in read_lines(scratch / "now")), strict=True)
        names = {old["env"] for old, new in pairs if new["raw_reward"] not in (None, old["raw_reward"])}
    return [f"the built-in grader of {name}" for name in sorted(names)]


def _with_fingerprints(setup: Setup, folder: RunFolder) -> Setup:
    """An evaluation of format version 1 has none. A file that is older than it still is what it was."""
    started = (folder.path / "config.yaml").stat().st_mtime
    unchanged = [path for path in named_files(setup.config) if path.stat().st_mtime <= started]
    return Setup(setup.config, {str(path): file_fingerprint(path) for path in unchanged} | setup.fingerprints)


def _other_rules(session: Session, before: Setup) -> Iterator[str]:
    now = setup_of(session, session.config.policy.model_name)
    stated = session.config.model_dump(mode="json", exclude_defaults=True)

    def differences(key: str, old: Any, new: Any, own: Any) -> Iterator[str]:
        """`own` has what is not a default. A setting that the earlier release lacked counts only if it is there."""
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            own = own if isinstance(own, Mapping) else {}
            for name in sorted(old.keys() | own.keys()):
                is_one_side = name not in old or name not in new
                # An environment that only one of them has is left unpaired.
                if not _NO_RULE.fullmatch(f"{key}.{name}") and not (key == "env" and is_one_side):
                    yield from differences(f"{key}.{name}", old.get(name), new.get(name), own.get(name))
            return
        is_hidden = MASK in f"{old}{new}" or ("${oc.env:" in str(old)) != ("${oc.env:" in str(new))
        is_comparable = not PLACEMENT.fullmatch(key) and not is_hidden
        if is_comparable and _by_content(old, before) != _by_content(new, now):
            yield key

    for section in ("env", "judges", "shaping"):
        yield from differences(section, before.config[section], now.config[section], stated.get(section))
    for key in [*map(judge_key, session.config.judges), *map(reward_model_key, session.config.env.named)]:
        if before.fingerprints.get(key, now.fingerprints.get(key)) != now.fingerprints.get(key):
            yield key


def _by_content(value: Any, setup: Setup) -> Any:
    """With its fingerprint in place of a file's path, as the project may have moved."""
    if isinstance(value, list):
        return [_by_content(item, setup) for item in value]
    if isinstance(value, Mapping):
        return {key: _by_content(item, setup) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    path, _, name = value.rpartition(":") if ".py:" in value else (value, "", "")
    return setup.fingerprints.get(path, path), name
