"""A disk cache for results that do not depend on this package, such as peers' counts.

Keys hold a hash of the source files that produce a result, so an edit recomputes it.
Delete the directory after upgrading a peer.
"""

import hashlib
import os
import pathlib
import pickle
import re
from collections.abc import Callable

CACHE_DIRECTORY = pathlib.Path(__file__).parent / "results" / "cache"


def hash_sources(*paths: str | os.PathLike) -> str:
    contents = sorted(pathlib.Path(path).read_bytes() for path in paths)
    return hashlib.sha256(b"".join(contents)).hexdigest()[:10]


def load_or_compute[T](key: str, compute: Callable[[], T]) -> T:
    path = CACHE_DIRECTORY / (re.sub(r"[^\w-]+", "_", key) + ".pickle")
    if not path.exists():
        contents = pickle.dumps(compute())
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents)
    return pickle.loads(path.read_bytes())
