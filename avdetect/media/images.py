"""Decoding of still images into upright 8-bit RGB."""

from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from avdetect.media.container import check_file, check_size, is_motion_jpeg, open_container
from avdetect.reasons import ReasonCode
from avdetect.utils.errors import MediaError

FORMATS = ("JPEG", "PNG", "WEBP")
# By EXIF orientation. Pillow's exif_transpose also rewrites the other tags, and fails on malformed ones.
EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image(path: Path) -> tuple[Image.Image, list[str]]:
    """Return the image at `path`, upright and composited on white, and notes on any content that was ignored."""
    check_file(path)
    try:
        with path.open("rb") as file:
            if is_motion_jpeg(file):
                raise MediaError(ReasonCode.EXPECTED_IMAGE)
        with Image.open(path, formats=FORMATS) as image:
            check_size(*image.size)
            is_animated = image.format != "MPO" and getattr(image, "is_animated", False)  # MPO: a photo with previews
            rgb = _convert_to_rgb(image)
            transpose = EXIF_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
            if transpose is not None:
                rgb = rgb.transpose(transpose)
            notes = ["only the first frame of the animation was used"] if is_animated else []
            return rgb, notes
    except UnidentifiedImageError:
        raise MediaError(_diagnose_unreadable_image(path)) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise MediaError("the image is past the limit of 8192×8192 pixels") from None
    except (OSError, SyntaxError, ValueError) as error:  # Pillow's PNG reader raises all three
        if cause := getattr(error, "strerror", None):
            raise MediaError(f"cannot be read: {cause}") from None
        raise MediaError(f"the image is damaged or cut short ({error})") from None


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "I;16":  # Pillow would clip 16-bit values instead of scaling them
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _diagnose_unreadable_image(path: Path) -> str | ReasonCode:
    try:
        with open_container(path) as container:
            brand = container.metadata.get("major_brand")
            if container.format.name != "gif" and brand not in ("avif", "heic", "heix", "mif1"):
                return ReasonCode.EXPECTED_IMAGE
    except MediaError as error:
        if error.code is not ReasonCode.EXPECTED_CLIP:
            return "not a readable JPEG, PNG or WebP image"
    return "this image is damaged or in another format; JPEG, PNG and WebP are supported"
