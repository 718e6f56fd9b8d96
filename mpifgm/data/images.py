"""Images in a folder per class. Each is turned upright, made RGB and resized to `data.image_size` squared."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from mpifgm.compression.segments import checksum
from mpifgm.data import keys
from mpifgm.data.base import Arrays, Reader, Schema, Summary, class_counts, class_indices, key_of
from mpifgm.data.config import DataConfig
from mpifgm.data.loading import report_reading
from mpifgm.errors import Refusal

Ranges = Mapping[str, Sequence[float]]

# The last few need a plug-in; listing them gets them reported instead of passed over.
_SUFFIXES = (
    ".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm",
    ".avif", ".heic", ".heif",
)  # fmt: skip


class ImageFolder(Reader):
    def __init__(self, path: Path, config: DataConfig) -> None:
        self.path, self.size = path, config.image_size
        self.files = [file for file in find_images(path) if path not in (file, file.parent)]
        if not self.files:
            raise Refusal(f"{path} has no images in sub-folders. Put each class's images in a folder named after it.")
        self.names = [file.relative_to(path).parts[0] for file in self.files]
        self.labels = np.unique([key_of(name) for name in self.names], return_inverse=True)[1]

    @classmethod
    def inputs(cls, path: Path, config: DataConfig, schema: Schema) -> Arrays:
        files = find_images(path)
        return Arrays(_pixels(files, schema.shape[1], schema.ranges), np.zeros(len(files)))

    def lots(self) -> np.ndarray:
        """An image keeps its key if it is moved to another class."""
        return keys.lots(keys.of_texts(file.name for file in self.files))

    def digest(self) -> str:
        sizes = (f"{file.relative_to(self.path)} {file.stat().st_size}" for file in self.files)
        return checksum(keys.of_texts(sizes)).hex()

    def summarize(self, rows: np.ndarray) -> Summary:
        ranges: Ranges = {}
        for done, row in enumerate(rows):
            report_reading(self.path, done / len(rows))
            with _opened(self.files[row]) as image:
                if kind := _deep_kind(image):
                    ranges = _widened(ranges, {kind: np.nanquantile(_levels(image), (0.002, 0.998)).tolist()})
        return {"shape": (3, self.size, self.size), "classes": dict(Counter(self.names)), "ranges": ranges}

    @staticmethod
    def agree(summaries: dict[int, Summary], config: DataConfig, is_new: bool = True) -> Schema:
        found = functools.reduce(_widened, (summary["ranges"] for summary in summaries.values()))
        schema = Reader.agree(summaries, config)
        schema.class_counts = class_counts(schema.classes, summaries.values())
        # White is where the camera's bits end, so that it hardly depends on which images there are.
        schema.ranges = {kind: (min(0.0, low), _full_scale(kind, high)) for kind, (low, high) in found.items()}
        return schema

    def load(self, rows: np.ndarray, schema: Schema) -> Arrays:
        y = class_indices((self.names[row] for row in rows), schema, self.path)
        return Arrays(_pixels([self.files[row] for row in rows], self.size, schema.ranges), y)


def find_images(path: Path) -> list[Path]:
    """In name order. Hidden files, and those that are not named like images, are passed over."""
    if path.is_file():
        return [path]
    entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith((".", "__MACOSX")))
    wanted = (entry for entry in entries if entry.is_dir() or entry.suffix.lower() in _SUFFIXES)
    return [file for entry in wanted for file in find_images(entry)]


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise Refusal(f"{file} is not a readable image ({error}). Replace or remove it.") from error


def _deep_kind(image: Image.Image) -> str | None:
    """For an image of more than 8 bits, which a plain conversion would clip or leave black. It must be unread."""
    if image.mode == "F":
        return "float"
    if image.mode.startswith("I"):
        return "whole"
    return "colour" if ";16" in str(getattr(image, "tile", "")) else None  # Pillow gives these by their high bytes


def _levels(image: Image.Image) -> np.ndarray:
    return np.nan_to_num(np.asarray(image.convert("RGB") if len(image.getbands()) > 1 else image, np.float32))


def _widened(ranges: Ranges, more: Ranges) -> Ranges:
    ends = {kind: [*ranges.get(kind, ()), *more.get(kind, ())] for kind in (*ranges, *more)}
    return {kind: (min(values), max(values)) for kind, values in ends.items()}


def _full_scale(kind: str, brightest: float) -> float:
    if kind == "float" and brightest <= 2:
        return 2.0 ** math.ceil(math.log2(brightest)) if brightest > 0 else 1.0
    return 2.0 ** math.ceil(math.log2(max(1.0, brightest) + 1)) - 1


def _pixels(files: Sequence[Path], size: int, ranges: Ranges) -> np.ndarray:
    pixels = np.empty((len(files), 3, size, size), np.uint8)
    for index, file in enumerate(files):
        report_reading(file.parent, index / len(files))
        with _opened(file) as opened:
            kind, image = _deep_kind(opened), ImageOps.exif_transpose(opened)
            if kind and kind in ranges:
                image = Image.fromarray(np.interp(_levels(image), ranges[kind], (0, 255)).round().astype(np.uint8))
            elif kind == "whole":
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image = image.convert("RGBA").resize((size, size), Image.Resampling.BILINEAR)
        flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        pixels[index] = np.asarray(flat)[..., :3].transpose(2, 0, 1)
    return pixels
