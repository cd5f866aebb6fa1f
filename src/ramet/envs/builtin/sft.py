"""Supervised fine-tuning. Its rows are not played: the rollout manager writes out their own assistant messages."""

from ramet.envs.builtin.settings import SftSettings
from ramet.envs.functions import RewardFunction


class Sft(RewardFunction):
    def __init__(self, settings: SftSettings) -> None:
        super().__init__(None)
        self.settings = settings
