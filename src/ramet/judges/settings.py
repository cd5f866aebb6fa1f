from collections.abc import Mapping
from typing import Annotated, Literal, Self, TypeAlias

import pydantic
from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from ramet.engines.settings import Share
from ramet.model.settings import Device
from ramet.settings import Conflicts, FilePath, Keywords, Settings, Url, code_reference, folder_or_hub_name, unanchored

Pairing: TypeAlias = Literal["circular", "all_pairs", "neighbours"]

POLICY = "policy"
PAIRWISE, GENRM, REMOTE = KINDS = ("pairwise", "genrm_compare", "remote")


def _type(value: object) -> str:
    if isinstance(value, str) and ":" not in value:
        if value not in KINDS:
            raise ValueError(f"should be 'file.py:Class' or one of {', '.join(KINDS)}, not {value!r}")
        return str(value)
    return code_reference(value)


class GenrmSettings(Settings):
    use_genrm_roles: bool = False
    """For a GenRM model: send the roles `principle`, `response_1` and `response_2`, and no prompt of ours."""
    default_score: Annotated[float, Field(ge=1, le=5)] = 3.0
    """Stands for a score that a verdict leaves out, and is the reward where all answers are the same."""
    default_ranking: Annotated[float, Field(ge=1, le=6)] = 3.5
    """Stands for a ranking that a verdict leaves out."""
    tiebreak_weight: NonNegativeFloat = 0.15
    """Equal scores are each moved by this times the ranking's distance from 3.5. The default keeps a tie-break below
    one point of score; Gym's rule is 1."""
    reasoning_bonus: NonNegativeFloat = 0.0
    """Added to the top response with the shortest reasoning."""
    answer_bonus: NonNegativeFloat = 0.0
    """Added to the top response with the shortest answer."""
    top_percentile: Share = 0.2
    """The share of a group that counts as top."""
    bonus_rule: Literal["shortest_of_top", "shortest_if_top"] = "shortest_of_top"
    """`shortest_if_top` is Gym's: only the shortest of the whole group can get a bonus."""
    group_reasoning_length_penalty_coeff: NonNegativeFloat = 0.0
    """The gap between the shortest and the longest reasoning. These terms sum to 0."""
    group_answer_length_penalty_coeff: NonNegativeFloat = 0.0
    """The same for the answer. An empty one counts as the longest."""
    group_style_penalty_coeff: NonNegativeFloat = 0.0
    """The same for the density of headings, lists, bold text and emoji."""
    length_type: Literal["tokens", "chars"] = "tokens"
    """Sampled tokens, shared between reasoning and answer by their characters; or characters, as in Gym."""


class ModelJudgeSettings(Settings):
    base_url: Url | None = None
    """An OpenAI-style endpoint, up to and including `/v1`; for `remote`, the server."""
    model: str | None = None
    """The judge: `policy`, a model to load, or with `base_url` a model's name at that endpoint."""
    device: Device = "auto"
    """Where a judge that is loaded runs."""
    verdict: Literal["text", "probabilities"] = "text"
    """`probabilities` reads the judge's next-token probabilities of the labels A and B, and samples nothing."""
    prompt_template: FilePath | None = None
    """Replaces our prompt. It has `{response_a}` and `{response_b}`, and may have `{conversation}`, `{principle}` and
    `{reference}`."""
    comparison_strategy: Pairing = "circular"
    """Each answer meets the next, or all others. `neighbours` pairs (0, 1), (2, 3) and so on, as NeMo RL does."""
    both_orders: bool = True
    """Show each pair in both orders, which cancels position bias."""
    num_judges_per_comparison: PositiveInt = 1
    """Passes over the same pairs, which are averaged."""
    max_retries: NonNegativeInt = 3
    """How often a call is retried if it fails or gives no verdict."""
    retry_wait_s: NonNegativeFloat = 0.2
    """The wait after a call that failed. It doubles with each try."""
    max_concurrency: PositiveInt = 64
    """The maximum number of concurrent calls."""
    request_timeout_s: PositiveFloat = 600.0
    """The timeout of one call to an endpoint."""
    max_new_tokens: PositiveInt = 4096
    """The maximum number of tokens in a verdict, reasoning included. A truncated verdict is malformed."""
    temperature: NonNegativeFloat = 0.6
    """The judge's sampling temperature."""
    top_p: Share = 0.95
    """The judge's top-p."""
    chat_template_kwargs: Keywords = Field(default_factory=dict)
    """Variables for the judge's chat template, such as `enable_thinking: false`."""
    extra_body: Keywords = Field(default_factory=dict)
    """Extra fields for the body of each request to an endpoint."""

    @pydantic.field_validator("model", mode="before")
    @classmethod
    def _located(cls, model: object, info: pydantic.ValidationInfo) -> object:
        """Only a model that is loaded here can be a folder."""
        is_name = model in (None, POLICY) or info.data.get("base_url", True)
        return unanchored(model) if is_name else folder_or_hub_name(model)


class GroupJudgeSettings(GenrmSettings, ModelJudgeSettings):
    type: Annotated[str, BeforeValidator(_type)]
    """`pairwise`, `genrm_compare`, `remote` for another server's `/compare`, or a `ComparisonStrategy` class."""
    agent_names: Annotated[list[str], Field(min_length=1)] | None = None
    """The environments and Gym agents that it judges. Null is all."""
    weight: float = 1.0
    """Its rewards are multiplied by this, and added to the environment's."""
    alone: bool = False
    """Leave the environment's own reward out. It is still reported, as `metric/own_reward`."""
    use_principle: bool = True
    """If false, a row's `principle` is ignored."""
    default_principle: str | None = None
    """What makes an answer better, for the rows without a `principle`."""
    validation: Literal["win_rate", "group"] = "win_rate"
    """In validation and `ramet eval`, compare each rollout with a fixed reference answer, or with its siblings."""
    timeout_s: PositiveFloat = 1800.0
    """The timeout for judging one group, including the time that it is queued."""
    api_key: str | None = None
    """Sent to `base_url` as a bearer token."""
    args: Keywords = Field(default_factory=dict)
    """Keyword arguments for a class of your own."""

    @property
    def calls_a_model(self) -> bool:
        return self.type in (PAIRWISE, GENRM)

    @property
    def is_policy(self) -> bool:
        return self.calls_a_model and self.model == POLICY and self.base_url is None

    def for_duels(self) -> Self:
        """Any lead is a whole win, so neither a position nor a small term for length may give one."""
        terms = (name for name in GenrmSettings.model_fields if name.endswith(("_bonus", "_coeff")))
        return self.model_copy(update={"both_orders": True, **dict.fromkeys(terms, 0.0)})

    def judges(self, environment: str, aliases: Mapping[str, str]) -> bool:
        """The name of a `verifiers` group stands for all its members."""
        return self.agent_names is None or any(
            aliases.get(name) == environment or environment.startswith(f"{name}/") for name in self.agent_names
        )

    def conflicts(self) -> Conflicts:
        if self.type != GENRM:
            yield from self.without_effect(f"unless type is {GENRM}", *GenrmSettings.model_fields)
        if self.type in KINDS:
            yield from self.without_effect("unless type is a class", "args")
        else:
            yield from self.without_effect("on a class, which takes args", "api_key")
        if self.type == REMOTE and self.base_url is None:
            yield "base_url", "is required by the type remote"
        if self.calls_a_model:
            yield from self._model_conflicts()
        else:
            shared = ("base_url", "max_concurrency", "max_retries") if self.type == REMOTE else ("max_retries",)
            keys = (name for name in ModelJudgeSettings.model_fields if name not in shared)
            yield from self.without_effect(f"unless type is {PAIRWISE} or {GENRM}", *keys)

    def _model_conflicts(self) -> Conflicts:
        if self.model is None:
            yield "model", "is required: `policy`, a model to load, or its name at base_url"
        if self.base_url is None:
            yield from self.without_effect("without base_url", "api_key", "request_timeout_s", "extra_body")
        if self.base_url or self.is_policy:
            yield from self.without_effect("unless the judge is loaded here", "device")
        if self.verdict == "probabilities":
            sampled = ("max_new_tokens", "temperature", "top_p", "num_judges_per_comparison", "use_genrm_roles")
            yield from self.without_effect("with verdict: probabilities", *sampled)
        elif self.temperature == 0:
            yield from self.without_effect("at temperature 0", "num_judges_per_comparison", "top_p")
        if self.use_genrm_roles:
            yield from self.without_effect("with use_genrm_roles", "prompt_template")
