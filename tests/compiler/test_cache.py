"""The compile cache. Whatever is wrong with it costs time, and never a result."""

import errno
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from nvdsl.compiler import Binary, Options, cache, compile_gpu_module, toolchain
from nvdsl.ir.rewriting import children
from nvdsl.runner.reading import Source, parse

MODULE = """gpu.module @m {
  gpu.func @k(%x: memref<i32>) kernel {
    %n = arith.constant 12345 : i32
    memref.store %n, %x[] : memref<i32>
    gpu.return
  }
}"""
BINARY = Binary("ptx é", b"\0cubin", "log")
KEY = "a" * 64

# Forks the workers after its imports, which would cost more than their compiles.
WORKERS = """
import hashlib, json, multiprocessing, sys
import mlir.ir, mlir.passmanager, mlir.dialects.gpu
from tests.compiler.test_cache import compiled
count = int(sys.argv[1])
together = multiprocessing.get_context("fork").Barrier(count)
def work(_):
    together.wait()
    return hashlib.sha256(compiled().cubin).hexdigest()
with multiprocessing.get_context("fork").Pool(count) as pool:
    print(json.dumps(pool.map(work, range(count), chunksize=1)))
"""


def compiled(text=MODULE, **options):
    module = parse(Source("k.mlir", text.encode()))
    return compile_gpu_module(children(module)[0], Options(**options))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NVDSL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_recent", type(cache._recent)())
    return tmp_path / "cache"


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def in_a_new_process(key=KEY, binary=BINARY):
    """What the cache gives with nothing in memory, and whether it had to build it."""
    cache._recent.clear()
    built = []
    return cache.cached(key, lambda: built.append(binary) or binary), bool(built)


def test_eight_cold_processes_and_another_hash_seed_share_one_entry(folder, tmp_path, request):
    counter = tmp_path / "ptxas"
    counter.write_text(f'#!/bin/sh\necho >> "{tmp_path}/runs"\nexec "{toolchain.ptxas()}" "$@"\n')
    counter.chmod(0o755)

    def digests(count, seed):
        settings = os.environ | {"PYTHONHASHSEED": seed, "NVDSL_PTXAS": str(counter)}
        command = [sys.executable, "-c", WORKERS, str(count)]
        return json.loads(
            subprocess.check_output(command, env=settings, cwd=request.config.rootpath)
        )

    cold = digests(8, "1")
    runs = (tmp_path / "runs").read_text()
    assert len({*cold, *digests(1, "2")}) == 1
    assert len(entries(folder)) == 1
    assert (tmp_path / "runs").read_text() == runs


def test_threads_compile_at_once():
    together = threading.Barrier(6)

    def work(number):
        together.wait()
        return compiled(MODULE.replace("12345", str(7000 + number % 2)))

    with ThreadPoolExecutor(6) as pool:
        binaries = list(pool.map(work, range(6)))
    for number, binary in enumerate(binaries):
        assert str(7000 + number % 2) in binary.ptx
        assert binary is binaries[number % 2]


def test_the_key_covers_the_ir_its_lines_and_the_options(folder):
    for _ in range(2):
        compiled()
        compiled(MODULE.replace("12345", "54321"))
        compiled("\n" + MODULE)
        compiled(arch="sm_80")
        compiled(ptxas_options=("-O1",))
        assert len(entries(folder)) == 5


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data[:9],
        lambda data: b"",
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    ],
    ids=["last byte", "cut short", "empty", "flipped bit"],
)
def test_a_damaged_entry_is_a_miss_and_is_mended(folder, damage):
    assert in_a_new_process() == (BINARY, True)
    (entry,) = entries(folder)
    entry.write_bytes(damage(entry.read_bytes()))
    assert in_a_new_process() == (BINARY, True)
    assert in_a_new_process() == (BINARY, False)


def test_an_entry_under_another_name_is_a_miss(folder):
    in_a_new_process()
    (entry,) = entries(folder)
    entry.rename(entry.with_name("a" + "b" * 63))
    other = Binary("other", b"", "")
    assert in_a_new_process("a" + "b" * 63, other) == (other, True)


def test_an_entry_that_goes_while_it_is_read(folder, monkeypatch):
    in_a_new_process()
    touch = os.utime
    monkeypatch.setattr(os, "utime", lambda path: (os.unlink(path), touch(path)))
    assert in_a_new_process() == (BINARY, False)
    assert in_a_new_process() == (BINARY, True)


def test_a_folder_that_cannot_be_made(folder):
    folder.write_text("a file is in the way")
    assert "12345" in compiled().ptx


# Permissions would not stop root, so the system's refusals are played here.
@pytest.mark.parametrize(
    ("call", "code"), [("open", errno.EROFS), ("open", errno.ENOSPC), ("replace", errno.ENOSPC)]
)
def test_a_read_only_or_full_folder_still_serves_its_entries(folder, monkeypatch, call, code):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    in_a_new_process()
    before = entries(folder)
    with monkeypatch.context() as patch:
        patch.setattr(os, call, refuse)
        patch.setattr(os, "utime", refuse)
        assert in_a_new_process() == (BINARY, False)
        assert in_a_new_process("b" * 64) == (BINARY, True)
    assert entries(folder) == before


def test_the_size_is_bounded_by_dropping_what_was_used_longest_ago(folder, monkeypatch, rng):
    monkeypatch.setattr(cache, "DISK_BYTES", 16 * 3500)
    keys = [f"a{number:063}" for number in range(4)]
    shard = folder / "kernels" / "a"
    shard.mkdir(parents=True)
    (shard / "notes.txt").write_bytes(bytes(9000))
    for age, key in enumerate(keys[:3]):
        in_a_new_process(key, Binary("", rng.bytes(1000), ""))
        os.utime(shard / key, (age, age))
    in_a_new_process(keys[0])
    in_a_new_process(keys[3], Binary("", rng.bytes(1000), ""))
    assert [path.name for path in entries(folder)] == [keys[0], *keys[2:], "notes.txt"]
