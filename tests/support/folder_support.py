"""A folder store without a cache, and its bytes as docs/format.md describes them."""

import hashlib
import json
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from pdxfer.cache.storage import Buffers, PageFormat, Part, open_storage

PAGE_BYTES = 8192
FORM = PageFormat("m", "uint8", "ab" * 8, range(1), (Part("k", 4096), Part("v", 4096)))


class Place(NamedTuple):
    data: Path
    offset: int
    nbytes: int
    checksum: bytes


def place_of(name):
    """Where the page with this name is, by a reading of its table that is not the product's."""
    table = name.read_bytes()
    magic, version, checksum, nbytes = struct.unpack_from("<8sI16sQ", table)
    assert (magic, version) == (b"PDXFERSG", 2)
    assert checksum == xxhash.xxh3_128_digest(table[28:] + bytes(-len(table[28:]) % 1024))
    at, texts, checksums = 36, [], []
    while at < len(table):
        texts.append(table[at + 1 : (at := at + 1 + table[at])])
        if len(texts) > 3:
            checksums.append(table[at : (at := at + 16)])
    segment, fingerprint, suffix, *keys = texts
    assert (fingerprint.decode(), suffix.decode()) == name.parts[-3:-1]
    slot = keys.index(bytes.fromhex(name.stem))
    return Place(
        name.parents[3] / "data" / segment.decode(), slot * nbytes, nbytes, checksums[slot]
    )


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 2
    path.write_bytes(data)


def damage_page(name):
    place = place_of(name)
    flip(place.data, place.offset + place.nbytes // 2)


def data_bytes(root):
    return sum(file.stat().st_size for file in Path(root).glob("data/*"))


def bytes_on_disk(root):
    """Of all pages and tables, each counted once however many names it has."""
    paths = (p for top in ("data", "pages", "queue", "writing") for p in Path(root, top).rglob("*"))
    files = [path.stat() for path in paths if path.is_file() and path.suffix != ".json"]
    return sum({file.st_ino: -(-file.st_size // 4096) * 4096 for file in files}.values())


def keys_of(prompt, pages):
    return [hashlib.sha256(f"{prompt} {page}".encode()).digest() for page in range(pages)]


def content_of(keys):
    pages = b"".join(hashlib.shake_128(key).digest(PAGE_BYTES) for key in keys)
    return np.frombuffer(pages, np.uint8)


def write_version_1(root, keys):
    """As the first release wrote pages. stored-v1 and tests/compat have that release's own."""
    Path(root, "unfinished").mkdir(parents=True, exist_ok=True)
    if not (marker := Path(root, "pdxfer.json")).exists():
        marker.write_text(json.dumps({"format": "pdxfer-pages", "version": 1}))
    for key in keys:
        name = f"{FORM.fingerprint}/{key[:1].hex()}/{key.hex()}.l0-1.all.page"
        payload = content_of([key]).tobytes()
        fields = b"PDXFERKV", 1, len(name), len(payload), xxhash.xxh3_128_digest(payload)
        header = (struct.pack("<8sIIQ16s", *fields) + name.encode()).ljust(4096, b"\0")
        (draft := Path(root, "unfinished/draft.tmp")).write_bytes(header + payload)
        (path := Path(root, "pages", name)).parent.mkdir(parents=True, exist_ok=True)
        draft.rename(path)


class Pages:
    """A store whose pages' bytes follow from their keys, so that every hit can be checked."""

    def __init__(self, url):
        self.storage = open_storage(url)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.storage.close()

    def put(self, keys):
        memory, buffers = self._memory(len(keys))
        memory[:] = content_of(keys)
        return self.storage.put(FORM, keys, buffers)

    def get(self, keys):
        memory, buffers = self._memory(len(keys))
        whole = self.storage.get(FORM, keys, buffers)
        for key, page, good in zip(keys, memory.reshape(-1, PAGE_BYTES), whole, strict=True):
            assert not good or np.array_equal(page, content_of([key])), "a hit has wrong bytes"
        return whole

    def count(self, keys):
        return self.storage.count(FORM, keys)

    def touch(self, keys):
        self.storage.touch(FORM, keys)

    def faults(self):
        return [wrong for _, wrong in self.storage.verify() if wrong]

    def _memory(self, pages):
        spare = np.zeros(pages * PAGE_BYTES + 4096, np.uint8)
        memory = spare[-spare.ctypes.data % 4096 :][: pages * PAGE_BYTES]
        starts = memory.ctypes.data + np.arange(pages)[:, None] * PAGE_BYTES
        return memory, [Buffers(starts, 4096), Buffers(starts + 4096, 4096)]
