"""A source's rows, checked once and then kept on disk."""

import copy
import hashlib
import logging
import pickle
import tempfile
import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from ramet.data.fields import with_columns
from ramet.data.holdout import Holdout
from ramet.data.layouts import CONVERSATION_COLUMNS, with_prompt_field
from ramet.data.media import check_for_media
from ramet.data.opening_tags import OpeningTags
from ramet.data.padding import without_padding
from ramet.data.prompt_files import Template, read_template
from ramet.data.readers import read
from ramet.data.rollouts import from_rollout, is_rollout, reason_to_leave_out
from ramet.data.rows import prompt_of, route
from ramet.data.settings import SourceSettings
from ramet.errors import BadInput, ConfigError
from ramet.records import Prompt, Row, Task

logger = logging.getLogger(__name__)

_SHOWN_PROBLEMS = 5
_CHECKED_AT_ONCE = 32


class Table:
    """Gives any row of a source by its index, at 8 bytes of memory for each.

    Every row is checked up front, so that none can stop a run hours in, and is copied to an unnamed temporary file, so
    that a source that changes meanwhile does not change the run. Raises `ConfigError` with the bad rows' places.
    `names` maps each name that a row may use to its environment. `check` asks an environment what is wrong with rows.
    `first_prompt` gives the prompt of a row's first trained reply, by which rows are held out, or raises `BadInput`.

    The rows that the source holds out are in the table `held_out` instead, which is closed with this one.
    """

    def __init__(
        self,
        source: SourceSettings,
        names: Mapping[str, str],
        check: Callable[[str, Sequence[Row]], Sequence[str | None]] | None = None,
        repeats: int = 1,
        first_prompt: Callable[[str, Prompt, Row], Prompt] = lambda environment, prompt, row: prompt,
    ) -> None:
        self.source = source
        self.checksum = 0
        self.held_out: Table | None = None
        self.routes_with_tools: set[str] = set()
        self.opening_tags = OpeningTags()
        self._first_prefill: str | None = None
        self._names = names
        self._check = check
        self._first_prompt = first_prompt
        self._unchecked: list[tuple[str, str, Row]] = []
        """The place, the environment and the row."""
        self._repeats = repeats
        self._left_out: Counter[str] = Counter()
        self._template: Template | None = None
        self._template_fields: list[str] | None = None
        # Such as `chosen` or `dialog`, whose last reply must not reach the model.
        is_supervised = "prompt" not in source.columns.get("prompt", "prompt").lower()
        self._last_assistant = source.last_assistant_message or ("reference" if is_supervised else None)
        self._offsets = array("q", [0])
        self._traits = tempfile.TemporaryFile()  # noqa: SIM115
        """For each row of the source: a hash of its prompt, one of itself, and its environment's number."""
        self._numbers: dict[str, int] = {}
        self._kept: Sequence[int] = ()
        """The indices of this table's rows among the source's."""
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        problems = self._fill()
        if problems:
            self.close()
            raise ConfigError(*problems)

    def __len__(self) -> int:
        return len(self._kept) * self._repeats

    @property
    def prompt_hashes(self) -> NDArray[np.int64]:
        return self._trait(0)

    @property
    def row_hashes(self) -> NDArray[np.int64]:
        return self._trait(1)

    @property
    def environments(self) -> NDArray[np.int64]:
        return self._trait(2)

    def task(self, index: int, group_id: str, epoch: int = 0) -> Task:
        number = self._kept[index // self._repeats]
        row = self._read(number)
        row_index = number * self._repeats + index % self._repeats
        return Task(group_id, self._route(row), self.prompt(row), row, self.source.name, row_index, epoch)

    def row_at(self, row_index: int) -> Row | None:
        """By a task's `row_index`, whether or not the row is held out."""
        number = row_index // self._repeats
        return self._read(number) if number < len(self._offsets) - 1 else None

    def prompt(self, row: Row) -> Prompt:
        """The row's prompt, with the source's system prompt and template applied."""
        return prompt_of(self._for_prompt(row), self.source.system_prompt, self._last_assistant, self._template)

    def problems_on_endpoint(self) -> Iterator[str]:
        for environment in dict.fromkeys(self._names.values()):
            yield from self.opening_tags.problems(environment)
        if self._first_prefill:
            yield (
                f"{self._first_prefill}: the prompt ends with a prefill, and an endpoint does not say whether it has "
                "continued one. Use the backend local or vllm_http, or set the source's `last_assistant_message` to "
                "reference or history"
            )

    def close(self) -> None:
        self._file.close()
        self._traits.close()

    def _for_prompt(self, row: Row) -> Row:
        """A `prompt` comes before `messages`, unless the source has chosen those."""
        if "messages" in self.source.columns and "prompt" not in self.source.columns and self._template is None:
            return row | {"prompt": None}
        return row

    def _bare_texts(self, row: Row, prompt: Prompt) -> Iterator[str]:
        """The texts that may have been through a chat template. A list of messages is taken at its word."""
        own = row.get("prompt")
        if row.get("responses_create_params") is not None:
            return
        if self._template or (isinstance(own, str) and own):
            yield prompt.messages[0]["content"]
        if self._template and self._template.takes_prompt:
            yield row["prompt"]

    def _read(self, number: int) -> Row:
        self._file.seek(self._offsets[number])
        row: Row = pickle.load(self._file)
        return row

    def _trait(self, column: int) -> NDArray[np.int64]:
        self._traits.seek(0)
        traits = np.frombuffer(self._traits.read(), np.int64)
        return np.repeat(traits[column::3][np.asarray(self._kept)], self._repeats)

    def _route(self, row: Row) -> str:
        return route({"task_source": self.source.env} if self.source.env else row, self._names)

    def _fill(self) -> list[str]:
        where = self.source.name if self.source.vf else self.source.path or self.source.name
        holdout = Holdout(self.source) if self.source.split_validation_size else None
        try:
            if self.source.prompt_file:
                self._template = read_template(self.source.prompt_file)
                self._template_fields = self._template.fields
            found = self._append_all(holdout)
            problems = list(islice(found, _SHOWN_PROBLEMS))
            more = sum(1 for _ in found)
            self._kept = range(len(self._offsets) - 1)
            if holdout and self._kept and not problems:
                self._hold_out(holdout)
        except BadInput as problem:
            return [f"{where}: {problem}"]
        if more:
            problems.append(f"{where}: {more:,} more rows are bad")
        left_out = "".join(f"; left out {count:,} {reason}" for reason, count in self._left_out.items())
        if not problems and not len(self):
            return [f"{where}: there are no rows{left_out}"]
        if left_out and not problems:
            logger.info("%s: kept %s rows%s.", where, f"{len(self._offsets) - 1:,}", left_out)
        return problems

    def _append_all(self, holdout: Holdout | None) -> Iterator[str]:
        """Yields the problems, in the order of the rows."""
        for file, unit, rows in read(self.source, self._template_fields or ("instruction", *CONVERSATION_COLUMNS)):
            try:
                for number, row in rows:
                    place = f"{file}, {unit} {number}"
                    try:
                        self._append(row, holdout, place, columnar=unit == "row")
                    except (BadInput, RecursionError) as error:
                        yield from self._checked()
                        problem = error if isinstance(error, BadInput) else "its values are nested too deeply"
                        yield f"{place}: {problem}"
                    if len(self._unchecked) >= _CHECKED_AT_ONCE:
                        yield from self._checked()
            except BadInput as error:
                yield f"{file}: {error}"
            yield from self._checked()

    def _checked(self) -> list[str]:
        """Have the environments check the rows that were appended since the last call. Returns their problems."""
        batch, self._unchecked = self._unchecked, []
        if self._check is None:
            return []
        problems: dict[int, str | None] = {}
        for name in dict.fromkeys(environment for _, environment, _ in batch):
            own = {index: row for index, (_, environment, row) in enumerate(batch) if environment == name}
            problems.update(zip(own, self._check(name, list(own.values())), strict=True))
        return [f"{place}: {problems[index]}" for index, (place, _, _) in enumerate(batch) if problems[index]]

    def _hold_out(self, holdout: Holdout) -> None:
        other = copy.copy(self)
        for table, indices in zip((self, other), holdout.split(), strict=True):
            table._kept = array("q", indices)
            table.checksum = zlib.crc32(table._kept, table.checksum)
        self.held_out = other

    def _append(self, raw: object, holdout: Holdout | None, place: str, *, columnar: bool) -> None:
        if isinstance(raw, BadInput):
            raise raw
        saved = with_columns(raw, self.source.columns)
        reason = reason_to_leave_out(saved, self.source)
        if reason:
            self._left_out[reason] += 1
            return
        if not self.source.allow_media:
            check_for_media(saved)
        row = without_padding(from_rollout(saved) if is_rollout(saved) else saved, columnar=columnar)
        row = with_prompt_field(row, self.source.columns, self._template_fields)
        prompt = prompt_of(self._for_prompt(row), None, self._last_assistant, self._template)
        bare = _bare_prompt(saved, prompt)
        environment = self._route(row)
        first = self._first_prompt(environment, prompt, row)
        if holdout:
            holdout.add(saved, _bare_prompt(saved, first))
        number = self._numbers.setdefault(environment, len(self._numbers))
        if prompt.tools:
            self.routes_with_tools.add(environment)
        if prompt.prefill and self._first_prefill is None:
            self._first_prefill = place
        for text in self._bare_texts(self._for_prompt(row), prompt):
            self.opening_tags.add(environment, text, place)
        self._unchecked.append((place, environment, row))
        # Of the row as it was saved, so that a run still resumes when Ramet has learned to read more into it.
        content = ascii(saved).encode()
        self.checksum = zlib.crc32(content, self.checksum)
        texts = tuple(str(message["content"]).strip() for message in bare.messages)
        row_hash = int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)
        self._traits.write(array("q", (hash((texts, bare.prefill)), row_hash, number)))
        self._offsets.append(self._offsets[-1] + self._file.write(pickle.dumps(row)))


def _bare_prompt(saved: Row, prompt: Prompt) -> Prompt:
    """Without what a template or other columns have added, so that those do not change which rows are held out."""
    text = saved.get("prompt")
    if not isinstance(text, str) or not text.strip() or prompt.left_out or saved.get("responses_create_params"):
        return prompt
    return Prompt(({"role": "user", "content": text},))
