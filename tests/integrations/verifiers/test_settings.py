"""What `env.vf` refuses before any library is loaded."""

import pytest

from ramet import ConfigError
from ramet.config.load import read_config


@pytest.mark.parametrize(
    ("given", "name"),
    [("owner/word-games@2", "word-games"), ("pkg.games:Chess", "games"), ("rewards.py", "rewards")],
)
def test_a_single_environment_takes_its_modules_name(project, given, name):
    project.configure(env={"vf": {"environment_name": given, "environment_config": None}}, data=None)
    config, problems = read_config(project.config, ["env.vf.timeout_s=5"], "train")
    assert not problems and list(config.env.vf) == [name] and config.env.vf[name].timeout_s == 5


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env.vf={environment_name: a, pakages: [b]}", "env.vf.pakages: unknown key; did you mean env.vf.packages"),
        ("env.vf={environment_name: gone.py}", "env.vf.environment_name: there is no file"),
        ("env.vf={environment_name: a, venv: nowhere}", "env.vf.venv: .* has no bin/python"),
        ("env.vf={environment_name: a, renderer: {name: b}}", "env.vf.renderer: has no effect unless client is train"),
        ("env.vf={environment_config: {size: 3}}", "environment_name: is required"),
        ("env.vf.main.environment_name=a", "env.vf.main: needs a name that no other environment has"),
        ("data.train={vf: words}", "data.train: names the rows of 'words', but env.vf has"),
        ("env.vf={environment_name: a}", "env.vf.a: .* has no verifiers. Name its `packages`"),
    ],
)
def test_a_wrong_entry_is_refused(project, override, message):
    with pytest.raises(ConfigError, match=message):
        project.train(override)
