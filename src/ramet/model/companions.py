"""The files that go beside a model's weights: its tokenizer, its processor's settings, and where it stops."""

from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from transformers.utils.hub import cached_file

from ramet.model import lora, multimodal
from ramet.model.loading import DECLARED_ENDS, load_config, load_generation_config, own_end_ids, reading

_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)


@dataclass(frozen=True, slots=True)
class Companions:
    tokenizer: Any
    generation: Any
    """A `GenerationConfig`."""
    processor_files: Mapping[str, bytes]

    @classmethod
    def of(cls, name: str, tokenizer: Any) -> Self:
        return cls(tokenizer, load_generation_config(name), read_processor_files(name))

    def stopping_at(self, end_ids: Collection[int], stop_strings: Sequence[str] | None) -> Self:
        """A copy whose generation config makes `generate` stop where the run's sampler does."""
        generation = deepcopy(self.generation)
        own = own_end_ids(generation)
        # The model's own come first, as `generate` pads with the first.
        generation.eos_token_id = [*own, *sorted(set(end_ids) - set(own))] or None
        generation.stop_strings = list(stop_strings or ()) or None
        setattr(generation, DECLARED_ENDS, own)
        generation._from_model_config = None  # With this flag, entries that transformers does not know are not read.
        return replace(self, generation=generation)

    def save_pretrained(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)
        self.generation.to_json_file(folder / "generation_config.json")
        for name, content in self.processor_files.items():
            (folder / name).write_bytes(content)


def read_processor_files(name: str) -> dict[str, bytes]:
    """The raw files, because loading a processor needs image libraries that training on text does not."""
    files: dict[str, bytes] = {}
    if not multimodal.is_multimodal(load_config(name)):
        return files
    with reading(name):
        for source in lora.lineage(name):
            for file in _PROCESSOR_FILES:
                path = cached_file(source, file, _raise_exceptions_for_missing_entries=False)
                if path:
                    files[file] = Path(path).read_bytes()
    return files
