import numpy as np
import pytest
from PIL import ExifTags, Image
from vlm_grpo.core.findings import InputError
from vlm_grpo.data import images
from vlm_grpo.data.example import Media, Origin

HERE = Origin("rows.jsonl", 1)


def loaded(path):
    image = images.load_image(Media(str(path)), HERE)
    assert image.mode == "RGB" and images.verify_image(Media(str(path)), HERE) == image.size
    return image


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("palette.png", Image.new("RGB", (8, 8), "red").convert("P"), (255, 0, 0)),
        ("clear.png", Image.new("RGBA", (8, 8), (0, 0, 0, 0)), (255, 255, 255)),
        ("grey-clear.png", Image.new("LA", (8, 8), (0, 0)), (255, 255, 255)),
        ("cmyk.jpg", Image.new("CMYK", (8, 8), (0, 255, 255, 0)), (255, 0, 0)),
        ("deep.png", Image.fromarray(np.full((8, 8), 32896, np.uint16)), (128, 128, 128)),
        ("float.tiff", Image.fromarray(np.full((8, 8), 0.5, np.float32)), (128, 128, 128)),
        ("dot.png", Image.new("1", (1, 1), 1), (255, 255, 255)),
    ],
)
def test_every_mode_looks_as_in_a_viewer(tmp_path, name, image, colour):
    image.save(tmp_path / name)
    assert loaded(tmp_path / name).getpixel((0, 0)) == pytest.approx(colour, abs=2)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
def test_exif_rotation_is_applied(tmp_path, suffix):
    stored = Image.new("RGB", (64, 32), "white")
    stored.paste("black", (0, 0, 32, 32))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored.save(tmp_path / f"a.{suffix}", exif=exif)
    upright = loaded(tmp_path / f"a.{suffix}")
    assert upright.size == (32, 64) and upright.getpixel((28, 4))[0] < 10 < upright.getpixel((4, 60))[0]


def test_an_image_over_the_limit_is_refused(tmp_path):
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    with pytest.raises(InputError, match="image-too-large"):
        loaded(tmp_path / "huge.png")
