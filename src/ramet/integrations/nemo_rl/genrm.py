"""GenRM. A server that compares in `/verify` stays as it is, and one that NeMo RL calls itself becomes a judge."""

from typing import Any

from ramet.integrations.gym.entries import MODELS, RESOURCES
from ramet.integrations.nemo_rl.draft import Draft, Key, dotted
from ramet.integrations.nemo_rl.recipe import MISSING
from ramet.judges.settings import GENRM, GenrmSettings

_SWITCH = "env.use_genrm_compare"
_AGENTS = "env.genrm_agent_names"
_SERVER = "env.genrm_compare_server_name"
_GYM = ("env", "nemo_gym")
_GROUP_SIZE = "num_rollouts_per_prompt"
_SAME = (*GenrmSettings.model_fields, "comparison_strategy", "num_judges_per_comparison", "default_principle")
# The judge's keys, with their paths within Gym's server.
_FROM_SERVER = {name: (name,) for name in (*_SAME, "use_principle")} | {
    "max_retries": ("genrm_parse_retries",),
    "max_new_tokens": ("genrm_responses_create_params", "max_output_tokens"),
    "temperature": ("genrm_responses_create_params", "temperature"),
    "top_p": ("genrm_responses_create_params", "top_p"),
}
_GYMS_RULES = {
    "use_genrm_roles": True,
    "use_principle": False,
    "both_orders": False,
    "max_new_tokens": 16384,
    "tiebreak_weight": 1,
    "bonus_rule": "shortest_if_top",
    "length_type": "chars",
}


def translate(draft: Draft) -> None:
    sizes = [key for key in draft.pending(_GYM) if key[-1] == _GROUP_SIZE and draft.given[key] not in (None, 0, 1)]
    for key in sizes:
        if draft.given[key] != draft.validation_repeats and draft.has("data.validation"):
            draft.to_do.append(
                f"grpo.val_num_generations_per_prompt: must equal {dotted(key)}, if validation rows go to that server"
            )
    if not (draft.get(_SWITCH) and draft.get(_AGENTS, True) and draft.uses_gym):
        draft.switched_off(_SWITCH, _AGENTS, _SERVER)
    elif any(GENRM in key for key in sizes):
        draft.needless("Gym's server compares each group in /verify", _SWITCH, _AGENTS, _SERVER)
    else:
        _judge(draft, str(draft.get(_SERVER, GENRM)))


def _judge(draft: Draft, name: str) -> None:
    server = _implementation(draft, name, RESOURCES)
    model = _implementation(draft, str(draft.get((*server, "genrm_model_server", "name"), "genrm_model")), MODELS)
    url = draft.get((*model, "base_url"))
    settings: dict[str, Any] = {
        "type": GENRM,
        "agent_names": draft.get(_AGENTS, ["genrm_simple_agent"]),
        "alone": True,
        "model": draft.get((*model, "model"), MISSING),
        "base_url": url[0] if isinstance(url, list) and url else url,
        "api_key": draft.get((*model, "api_key")),
        **{key: draft.get((*server, *path)) for key, path in _FROM_SERVER.items()},
    }
    for key, value in settings.items():
        if value is not None:
            draft.derive(f"judges.{GENRM}.{key}", value)
    for key, value in _GYMS_RULES.items():
        draft.pin(f"judges.{GENRM}.{key}", value, "as in Gym")
    draft.derive(f"judges.{GENRM}.type", GENRM, _SWITCH, _SERVER)
    draft.derive(f"judges.{GENRM}.agent_names", settings["agent_names"], _AGENTS)
    if not url:
        draft.to_do.append(f"judges.{GENRM}.base_url: give one, or the judge is loaded here, beside Gym's own copy")
    draft.differences.append("A comparison without a verdict is left out, and validation gives the judge's win rate.")
    draft.to_do.append(
        f"judges.{GENRM}: add what only Gym's files say of {name} and its model; "
        f"if they give it a {_GROUP_SIZE} above 1, it compares by itself, so remove this judge"
    )


def _implementation(draft: Draft, entry: str, kind: str) -> Key:
    section = (*_GYM, entry, kind)
    return next((key[:5] for key in draft.given if key[:4] == section), section)
