"""Compiled modules, kept in the process and on disk. Whatever is wrong with an entry is a miss."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import struct
import tempfile
import threading
import zlib
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

from nvdsl import config
from nvdsl.compiler import toolchain
from nvdsl.compiler.binary import Binary
from nvdsl.compiler.options import Options

MEMORY_ENTRIES = 256
DISK_BYTES = 1 << 30

# The entries are spread over 16 folders by their key's first digit. Each is trimmed to its share
# of the bound, so that a write looks at a sixteenth of the cache.
_SHARDS = 16
_OURS = re.compile(r"[0-9a-f]{64}(\.\w+\.partial)?")
_LENGTHS = struct.Struct("<2Q")

_lock = threading.Lock()
_recent: OrderedDict[str, Binary] = OrderedDict()


def key(bytecode: bytes, options: Options) -> str:
    """The digest of all that decides a compile's result: the IR, the options and the tools."""
    setting = repr((_own_source(), toolchain.identity(), options))
    return hashlib.sha256(setting.encode() + bytecode).hexdigest()


@functools.cache
def _own_source() -> str:
    folder = Path(__file__).parent
    sources = sorted([*folder.rglob("*.py"), *(folder.parent / "ir").glob("*.py")])
    return hashlib.sha256(b"\0".join(source.read_bytes() for source in sources)).hexdigest()


def cached(key: str, build: Callable[[], Binary]) -> Binary:
    """The entry for `key`, built if there is none. Threads that race all get the same object."""
    with _lock:
        if key in _recent:
            _recent.move_to_end(key)
            return _recent[key]
    path = config.cache_folder() / "kernels" / key[0] / key
    binary = _read(path)
    if binary is None:
        binary = build()
        # A cache that is full or read-only costs time, never a result.
        with contextlib.suppress(OSError):
            _write(path, binary)
            _trim(path.parent)
    with _lock:
        binary = _recent.setdefault(key, binary)
        if len(_recent) > MEMORY_ENTRIES:
            _recent.popitem(last=False)
    return binary


def _read(path: Path) -> Binary | None:
    try:
        # zlib's checksum catches an entry that is cut short or damaged.
        data = zlib.decompress(path.read_bytes())
    except (OSError, zlib.error):
        return None
    name, data = data[: len(path.name)], data[len(path.name) :]
    if name != path.name.encode():
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    ptx_length, log_length = _LENGTHS.unpack_from(data)
    _, ptx, log = struct.unpack_from(f"{_LENGTHS.size}s{ptx_length}s{log_length}s", data)
    return Binary(ptx.decode(), data[_LENGTHS.size + ptx_length + log_length :], log.decode())


def _write(path: Path, binary: Binary) -> None:
    ptx, log = binary.ptx.encode(), binary.log.encode()
    data = b"".join((path.name.encode(), _LENGTHS.pack(len(ptx), len(log)), ptx, log, binary.cubin))
    write_atomically(path, zlib.compress(data, level=1))


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    handle, partial = tempfile.mkstemp(".partial", f"{path.name}.", path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(content)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


def _trim(shard: Path) -> None:
    """Removes the entries that were used longest ago, until the rest fit."""
    entries = []
    for entry in os.scandir(shard):
        if _OURS.fullmatch(entry.name):
            with contextlib.suppress(FileNotFoundError):
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    room = DISK_BYTES // _SHARDS
    for _, size, path in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            Path(path).unlink(missing_ok=True)
