"""Each built-in environment's options, apart from its code so that checking a config imports no grader."""

from typing import Annotated, Literal, TypeAlias

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from ramet.settings import Conflicts, FilePath, Keywords, Pattern, Settings, Url

GradingMode: TypeAlias = Literal[
    "strict_single_letter_boxed", "lenient_boxed", "lenient_answer_colon", "lenient_answer_colon_md"
]


class JudgeSettings(Settings):
    base_url: Url
    """An OpenAI-style endpoint, up to and including `/v1`."""
    model: str
    """The name of the judge model at that endpoint."""
    api_key: str | None = None
    """The API key, which is sent as a bearer token."""
    max_new_tokens: PositiveInt = 2048
    """The maximum number of tokens in a verdict, including its reasoning."""
    temperature: NonNegativeFloat = 0.0
    """The judge's sampling temperature."""
    max_connections: PositiveInt = 64
    """The maximum number of concurrent requests."""
    extra_body: Keywords = Field(default_factory=dict)
    """Extra fields that are merged into the body of each request."""


class GraderSettings(Settings):
    grader_timeout_s: PositiveFloat = 10.0
    """The timeout for grading one answer. The grader is then killed, the answer gets 0, and it counts in
    `grader_timeouts`."""


class McqaSettings(GraderSettings):
    grading_mode: GradingMode | None = None
    """How the chosen letter is extracted. Null uses the row's mode, or else `strict_single_letter_boxed`."""


class MathSettings(GraderSettings):
    judge: JudgeSettings | None = None
    """An LLM judge for answers that the symbolic check can neither accept nor rule out. It is asked in both orders."""


class StringMatchSettings(Settings):
    relative_tolerance: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """How far a number may be from the expected one, as a fraction of it."""


class StructuredOutputsSettings(GraderSettings):
    require_all_properties: bool = False
    """Treat optional properties as required, as Gym does."""


class LlmJudgeSettings(GraderSettings):
    judge: JudgeSettings
    prompt_template: FilePath | None = None
    """A file that replaces the prompt. It has `{question}`, `{expected_answer}` and `{generated_answer}`."""
    equal_label: Annotated[str, Field(min_length=1)] = "[[A=B]]"
    """The judge's verdict for a correct answer."""
    not_equal_label: Annotated[str, Field(min_length=1)] = "[[A!=B]]"
    """The judge's verdict for a wrong answer."""
    check_twice_swap: bool = False
    """Ask again with the two answers swapped, and give the reward only if both verdicts call them equal."""
    response_extract_regex: Pattern | None = None
    """Show the judge only the last match of this pattern. A row's `template_metadata.output_regex` overrides it."""


class ReasoningGymSettings(GraderSettings):
    sandbox: Literal["bubblewrap", "none"] = "bubblewrap"
    """Some scorers evaluate the answer as Python. With `none`, it runs as you, with your files and your network."""


class CodeSettings(Settings):
    sandbox: Literal["bubblewrap", "none"] = "bubblewrap"
    """With `none`, the model's code runs as you, with your files and your network."""
    unit_test_timeout_secs: PositiveInt = 10
    """The CPU time limit of one test. Its wall-clock limit is three times as long."""
    memory_mib: PositiveInt = 2048
    """The limit on the address space of each process."""
    max_processes: PositiveInt = 16
    """The maximum number of processes and threads in one test."""
    num_processes: PositiveInt | None = None
    """The number of programs that run at once. Null means one for each CPU."""

    def conflicts(self) -> Conflicts:
        if self.sandbox == "none":
            yield from self.without_effect("without a sandbox", "max_processes")


class SftSettings(Settings):
    only_unmask_final: bool = False
    """Train only on the last assistant message of each conversation."""


BUILT_IN: dict[str, tuple[str, type[Settings]]] = {
    "mcqa": ("mcqa:Mcqa", McqaSettings),
    "math": ("maths:Maths", MathSettings),
    "string_match": ("string_match:StringMatch", StringMatchSettings),
    "structured_outputs": ("structured_outputs:StructuredOutputs", StructuredOutputsSettings),
    "instruction_following": ("instructions:InstructionFollowing", GraderSettings),
    "reasoning_gym": ("reasoning_tasks:ReasoningGym", ReasoningGymSettings),
    "translation": ("translation:Translation", GraderSettings),
    "code": ("programs:Code", CodeSettings),
    "llm_judge": ("llm_judge:LlmJudge", LlmJudgeSettings),
    "counter": ("counter:Counter", Settings),
    "sft": ("sft:Sft", SftSettings),
}
"""By name: the module and class, and the options."""
