"""Answers that must fit a JSON Schema: as JSON, YAML, XML, TOML or CSV text, or as the arguments of a tool call."""

from ramet.chat.messages import mapping_of
from ramet.envs.base import Episode
from ramet.envs.builtin.base import KillableGrader
from ramet.envs.builtin.forms import Form
from ramet.envs.builtin.settings import StructuredOutputsSettings
from ramet.errors import BadInput
from ramet.records import Row, Score

_CHOICES = {"schema_type": ("json", "yaml", "xml", "toml", "csv"), "response_mode": ("text", "tool_call")}


class StructuredOutputs(KillableGrader):
    grader = "structured_grader:grade"
    packages = ("jsonschema", "xmltodict")
    settings: StructuredOutputsSettings

    def check_row(self, row: Row) -> None:
        if not mapping_of(row.get("schema_str"), "schema_str"):
            raise BadInput("schema_str should be a JSON Schema")
        for name, choices in _CHOICES.items():
            if (row.get(name) or choices[0]) not in choices:
                raise BadInput(f"{name} should be one of {choices}, not {row[name]!r}")

    def check_gold(self, row: Row) -> None:
        # Only once the extra is known to be there.
        from ramet.envs.builtin.schemas import asks_nothing
        from ramet.envs.builtin.structured_grader import read_row

        validator, golds = read_row(row, self.settings.require_all_properties)
        if not golds and validator.schema and asks_nothing(validator):
            keys = list(validator.schema)
            raise BadInput(f"schema_str would pay any reply, as it has no keyword such as `type`, only {keys!r:.100}")

    def forms(self, row: Row) -> list[Form]:
        return [] if row.get("response_mode") == "tool_call" else [Form.BARE]

    async def score(self, episode: Episode) -> Score:
        calls = [call["function"] for call in episode.messages[-1].get("tool_calls", ())]
        return await self.grade(episode.answer, calls, episode.row, self.settings.require_all_properties)
