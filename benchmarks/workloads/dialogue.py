"""Episodes of a fixed number of turns."""

import zlib

import ramet


class Dialogue(ramet.Environment):
    """With `rewrite`, a reply is struck from the history once it has been answered, as reasoning is. That branches."""

    def __init__(self, turns: int, rewrite: bool = False) -> None:
        self.turns, self.rewrite = turns, rewrite

    async def rollout(self, episode: ramet.Episode) -> None:
        await episode.generate()
        for turn in range(1, self.turns):
            if self.rewrite and turn > 1:
                episode.messages[-3] = {"role": "assistant", "content": "(left out)"}
            episode.messages.append({"role": "user", "content": f"Check that again, for time number {turn}."})
            await episode.generate()

    def score(self, episode: ramet.Episode) -> float:
        return zlib.crc32(repr(episode.messages).encode()) / 2**32
