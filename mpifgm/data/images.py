"""Images in a folder per class. Each is turned upright, made RGB and resized to `data.image_size` squared."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from mpifgm.data.base import Arrays, Reader, Schema, Summary, class_indices, key_of
from mpifgm.data.config import DataConfig
from mpifgm.errors import Refusal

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
        return Arrays(_pixels(files, schema.shape[1]), np.zeros(len(files)))

    def summarize(self, rows: np.ndarray) -> Summary:
        return {"shape": (3, self.size, self.size), "classes": list(dict.fromkeys(self.names))}

    def load(self, rows: np.ndarray, schema: Schema) -> Arrays:
        y = class_indices((self.names[row] for row in rows), schema, self.path)
        return Arrays(_pixels([self.files[row] for row in rows], self.size), y)


def find_images(path: Path) -> list[Path]:
    """In name order. Hidden files, and those that are not named like images, are passed over."""
    if path.is_file():
        return [path]
    entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith((".", "__MACOSX")))
    return [
        file for entry in entries if entry.is_dir() or entry.suffix.lower() in _SUFFIXES for file in find_images(entry)
    ]


def _pixels(files: Sequence[Path], size: int) -> np.ndarray:
    pixels = np.empty((len(files), 3, size, size), np.uint8)
    for index, file in enumerate(files):
        try:
            with Image.open(file) as opened:
                image = ImageOps.exif_transpose(opened)
                if image.mode.startswith("I"):  # 16 bits, which a plain conversion would clip to white
                    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                image = image.convert("RGBA").resize((size, size), Image.Resampling.BILINEAR)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise Refusal(f"{file} is not a readable image ({error}). Replace or remove it.") from error
        flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        pixels[index] = np.asarray(flat)[..., :3].transpose(2, 0, 1)
    return pixels
