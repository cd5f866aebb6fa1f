"""Plays and scores the episodes of an environment."""

from typing import TypeAlias

from ramet.envs.base import Environment

Runner: TypeAlias = Environment
