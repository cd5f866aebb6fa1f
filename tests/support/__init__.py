"""Tiny real models, and helpers to run them."""

import pytest

pytest.register_assert_rewrite("support.grading", "support.ranks")
