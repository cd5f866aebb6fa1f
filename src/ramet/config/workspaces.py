"""The rules that keep a run's own files out of its workspaces."""

from collections.abc import Iterator
from pathlib import Path

from ramet.config.schema import Config
from ramet.envs.bubblewrap import always_readable
from ramet.envs.workspace.settings import WorkspaceSettings
from ramet.settings import Conflicts, within


def workspace_conflicts(config: Config) -> Conflicts:
    for name, settings in config.env.named.items():
        if settings.workspace is None:
            continue
        key = f"env.{name}.workspace"
        if settings.agent:
            unused = settings.workspace.without_effect("with an agent", "tools", "timeout_s", "max_output_chars")
            yield from within(key, unused)
        for part, shown in _shown_paths(settings.workspace):
            exposed = next((path for path in _private_paths(config) if path.is_relative_to(shown)), None)
            if exposed:
                yield key + part, f"would show the model {exposed}, as it shows {shown}"


def _shown_paths(settings: WorkspaceSettings) -> Iterator[tuple[str, Path]]:
    yield from (("", path) for path in always_readable())
    yield from ((".readable", path) for path in settings.readable)
    if settings.files:
        yield ".files", settings.files


def _private_paths(config: Config) -> Iterator[Path]:
    yield config.run_dir or Path("runs").resolve()
    for sources in (config.data.train or (), *config.data.validation.values()):
        yield from (source.path for source in sources if source.path)
        scripts = (source.generator.rpartition(":")[0] for source in sources if source.generator)
        yield from (Path(script) for script in scripts if script.endswith(".py"))
