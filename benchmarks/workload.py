"""The input images and workload sizes of a benchmark run."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from convatlas.inputs.images.discovery import find_image_files


@dataclass
class Workload:
    data_directory: Path
    temp_directory: Path
    quick: bool

    def get_size(self, full: int, quick: int) -> int:
        return quick if self.quick else full

    def get_rounds(self, full: int) -> int:
        return self.get_size(full, 1)

    @cached_property
    def cifar_directory(self) -> Path:
        directory = self.temp_directory / "cifar"
        subprocess.run(
            [sys.executable, self.data_directory / "unpack_cifar10.py", directory], check=True
        )
        return directory

    @cached_property
    def cifar_jpegs(self) -> Path:
        return self.subsample(
            self.cifar_directory / "cifar10-test-jpeg", self.get_size(10_000, 400)
        )

    def sample_photos(self, count: int) -> Path:
        return self.subsample(self.data_directory / "imagenet-sample", count)

    def subsample(self, source: Path, count: int) -> Path:
        """Return a directory of `count` evenly spaced images from `source`."""
        names = find_image_files(source).names
        if count >= len(names):
            return source
        directory = self.temp_directory / f"{source.name}-{count}"
        for name in names[:: len(names) // count][:count]:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, directory / name)
        return directory
