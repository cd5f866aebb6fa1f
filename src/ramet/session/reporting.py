"""Connects a run's metrics to the diagnosis and to the sinks."""

from ramet.config.saved import as_saved
from ramet.report.commentary import Commentary
from ramet.report.sinks import Sinks
from ramet.session.run import Run


def follow_metrics(run: Run, first_step: int = 0) -> Commentary:
    """To be called once the folder has been started or resumed."""
    config = as_saved(run.inputs.config)
    commentary = Commentary(config, run.folder.read_metrics())
    sinks = run.stack.enter_context(Sinks(run.inputs.config.logger, run.folder.path, config, first_step))
    run.folder.listeners += [sinks.write, commentary.hear]
    return commentary
