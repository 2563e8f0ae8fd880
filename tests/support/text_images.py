"""Synthetic images of text, whose background and symmetry can be controlled."""

import numpy as np
from PIL import Image, ImageDraw

from tests.support.training import make_part


def make_text_dataset(texts, *, background=0, max_offset=0, random_flip=False, count_per_class=150):
    """Return 32x32 images with one class for each of `texts`, in white on noise of at least `background`."""
    rng = np.random.default_rng(0)
    images = []
    for text in texts * count_per_class:
        image = Image.fromarray(rng.integers(background, background * 3 // 2 + 1, (32, 32), dtype=np.uint8))
        position = 16 + rng.integers(-max_offset, max_offset + 1, 2)
        ImageDraw.Draw(image).text(position.tolist(), text, 255, anchor="mm", font_size=14)
        column_step = rng.choice([1, -1]) if random_flip else 1
        images.append(np.asarray(image)[None, :, ::column_step])
    return make_part(images, np.arange(len(images)) % len(texts))
