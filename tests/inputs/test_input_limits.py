"""Decompression bombs are rejected from their headers, in a process with a memory limit."""

import io
import struct
import subprocess
import sys
import zipfile
import zlib

import numpy as np
import pytest
from PIL import Image

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's RLIMIT_AS and /proc")

READ_SCRIPT = """
import resource, sys
from pathlib import Path
import imagecodecs
from convatlas.inputs.images.resizing import ResizeConfig
from convatlas.errors import AtlasError
from convatlas.inputs.images.loading import load_images

used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 192 * 2**20,) * 2)
try:
    images = load_images(sys.argv[1], Path())
    batch = images.read_batch(range(len(images)), ResizeConfig((224, 224, 3), "crop"))
    print(batch.indices.tolist(), *batch.log.skipped.values(), sep="\\n")
except AtlasError as error:
    print(error)
"""


def read_with_memory_limit(path):
    command = [sys.executable, "-c", READ_SCRIPT, path]
    return subprocess.check_output(command, text=True, timeout=30).splitlines()


def make_png_with_declared_size(side, bit_depth):
    def encode_chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, bit_depth, 2, 0, 0, 0)
    chunks = [header, b"IDAT" + zlib.compress(bytes(10**6)), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(encode_chunk, chunks))


def test_oversized_images_are_skipped_and_a_24_megapixel_jpeg_is_read(tmp_path):
    Image.new("RGB", (6000, 4000), "red").save(tmp_path / "0.jpg")  # 72 MB of pixels
    for side, bit_depth in [(11_000, 8), (11_000, 16), (60_000, 8)]:
        (tmp_path / f"{side}-{bit_depth}.png").write_bytes(
            make_png_with_declared_size(side, bit_depth)
        )
    assert read_with_memory_limit(tmp_path) == [
        "[0]",
        *["larger than the limit of 120 megapixels"] * 3,
    ]


@pytest.mark.parametrize(
    ("gibibytes", "message"),
    [(40, "unpacks to 40.0 GiB, over the limit of 4 GiB"), (2, "does not fit in memory")],
)
def test_rejects_npz_decompression_bomb(tmp_path, gibibytes, message):
    header = io.BytesIO()
    header_fields = {"descr": "|u1", "fortran_order": False, "shape": (gibibytes, 2**15, 2**15)}
    np.lib.format.write_array_header_1_0(header, header_fields)
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", header.getvalue() + bytes(10**6))
        # Only declare the size, since compressing gigabytes would take minutes.
        archive.getinfo("x.npy").file_size = gibibytes * 2**30
    assert message in read_with_memory_limit(tmp_path / "a.npz")[0]
