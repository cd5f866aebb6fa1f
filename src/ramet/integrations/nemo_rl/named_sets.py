"""The datasets that NeMo RL knows by name, as far as a choice of columns gives the same rows."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class NamedSet:
    """Without a `prompt`, rows are conversations. `held_out` is the default share, and None if it is never split."""

    dataset: str
    prompt: str | None = "problem"
    answer: str | None = "answer"
    split: str = "train"
    subsets: tuple[str | None, ...] = (None,)
    held_out: float | None = None
    system: str | None = None


_OPEN_MATH = NamedSet("nvidia/OpenMathInstruct-2", answer="expected_answer", split="train_1M", held_out=0.05)
_GSM8K = NamedSet("openai/gsm8k", "question", subsets=("main",))

NAMED_SETS = {
    "OpenMathInstruct-2": _OPEN_MATH,
    "openmathinstruct2": _OPEN_MATH,
    "OpenR1-Math-220k": NamedSet("open-r1/OpenR1-Math-220k", subsets=("default",), held_out=0),
    "DeepScaler": NamedSet("agentica-org/DeepScaleR-Preview-Dataset"),
    "DAPOMath17K": NamedSet("BytedTsinghua-SIA/DAPO-Math-17k", "prompt.0.content", "reward_model.ground_truth"),
    "DAPOMathAIME2024": NamedSet("BytedTsinghua-SIA/AIME-2024", "prompt.0.content", "reward_model.ground_truth"),
    "AIME2024": NamedSet("HuggingFaceH4/aime_2024"),
    "AIME2025": NamedSet("opencompass/AIME2025", "question", split="test", subsets=("AIME2025-I", "AIME2025-II")),
    "AIME2026": NamedSet("MathArena/aime_2026"),
    "gsm8k": _GSM8K,
    "GSM8K": _GSM8K,
    "HelpSteer3": NamedSet("nvidia/HelpSteer3", "context", None, subsets=("preference",)),
    "squad": NamedSet("rajpurkar/squad", "question", "answers.text.0", system="context"),
    "tulu3_sft_mixture": NamedSet("allenai/tulu-3-sft-mixture", None, held_out=0.05),
    "Nemotron-Cascade-2-SFT-Math": NamedSet(
        "nvidia/Nemotron-Cascade-2-SFT-Data", None, subsets=("math",), held_out=0.05
    ),
}

MEDIA_SETS = (
    *("clevr-cogent", "clevr_cogent", "geometry3k", "refcoco", "mmpr-tiny", "general-conversation-jsonl"),
    *("avqa", "audiomcq", "mmau", "TwinkStart/MMAU", "daily-omni", "intent-train", "intent-bench"),
)
