"""Seeds that follow from what they are for, and so from neither timing nor order."""

import hashlib


def seed_of(*parts: object) -> int:
    text = "/".join(map(str, parts)).encode(errors="replace")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest()) >> 1
