"""The text of token ids, from the tokenizer that a run has saved."""

from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from ramet.report.viewer.tail import Stamp, stamp_of


class TokenTexts:
    """`problem` says why there is no text, if there is none."""

    def __init__(self, path: Path) -> None:
        self.problem: str | None = None
        self._path = path
        self._stamp: Stamp | None = None
        self._tokenizer: Tokenizer | None = None

    def refresh(self) -> None:
        stamp = stamp_of(self._path)
        if stamp == self._stamp:
            return
        self._stamp = stamp
        self._tokenizer = self.problem = None
        try:
            self._tokenizer = Tokenizer.from_file(str(self._path))
        except Exception as error:  # The library raises nothing narrower.
            self.problem = f"cannot be read ({error})" if stamp.size else "is missing"

    def text(self, ids: Sequence[int]) -> str:
        if self._tokenizer is None:
            return " ".join(map(str, ids))
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False))

    def pieces(self, ids: Sequence[int], before: Sequence[int] = ()) -> list[str | None]:
        """Each id's text. One that ends within a character has None, and the id that completes it has the whole.

        The id `before` them decides whether some tokenizers begin with a space.
        """
        if self._tokenizer is None:
            return [f"{each} " for each in ids]
        context = list(before[-1:])
        try:
            stream = DecodeStream(skip_special_tokens=False)
            pieces = [stream.step(self._tokenizer, each) for each in (*context, *ids)][len(context) :]
        except Exception:  # Bytes that form no character can change text that the stream has already given.
            return [self.text([each]) for each in ids]
        if pieces and pieces[-1] is None:
            start = max((place + 1 for place, piece in enumerate(pieces) if piece is not None), default=0)
            pieces[-1] = self.text(ids[start:])
        return pieces
