"""Augmentations that simulate recording and sharing. They do not read labels, so both classes are treated equally."""

from collections.abc import Callable
from functools import cache
from typing import Literal

import cv2
import numpy as np
import torch

from avdetect.data.augment_audio import augment_shared_audio
from avdetect.media.frame import LUMA_WEIGHTS, resize_image
from avdetect.media.writer import roundtrip_audio_codec, roundtrip_h264

Inputs = dict[str, np.ndarray]
RandomGenerator = np.random.Generator
ArrayTransform = Callable[[np.ndarray], np.ndarray]
SPATIAL_INPUTS = ("video", "mask")  # inputs that get the same geometric transform
CAPTION_CHARACTERS = list("ABCDEFGHIKLMNOPRSTUVWYaeiourstn   ")


def map_frames(frames: np.ndarray, transform: ArrayTransform) -> np.ndarray:
    return np.stack([transform(frame) for frame in frames])


def warp_frames(frames: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Apply the affine `matrix` [2, 3] to each of `frames`, with reflected borders."""
    height, width = frames.shape[1:3]
    return map_frames(
        frames, lambda frame: cv2.warpAffine(frame, matrix, (width, height), borderMode=cv2.BORDER_REFLECT)
    )


def jitter_color(frames: np.ndarray, rng: RandomGenerator, strength: float) -> np.ndarray:
    """Change saturation, white balance, contrast and brightness, each by up to about `strength`."""
    saturation, contrast = 1 + strength * rng.uniform(-1, 1, 2)
    white_balance = 1 + strength / 4 * rng.uniform(-1, 1, (3, 1))
    brightness = 1 + strength * rng.uniform(-1, 1)
    saturation_matrix = saturation * np.eye(3) + (1 - saturation) * np.array(LUMA_WEIGHTS)
    color_matrix = brightness * (contrast * white_balance * saturation_matrix)
    offset = brightness * (1 - contrast) * float(frames[0, ::4, ::4].mean())
    affine_matrix = np.column_stack([color_matrix, np.full(3, offset)])
    return map_frames(frames, lambda frame: cv2.transform(frame, affine_matrix))


def rescale_round_trip(frames: np.ndarray, scale: float, transform: ArrayTransform = np.asarray) -> np.ndarray:
    """Resize `frames` by `scale`, apply `transform`, and restore the input size."""
    height, width = frames.shape[1:3]
    # H.264 requires even dimensions.
    scaled_width = 2 * max(round(width * scale / 2), 1)
    scaled_height = 2 * max(round(height * scale / 2), 1)
    scaled_frames = map_frames(frames, lambda frame: resize_image(frame, (scaled_width, scaled_height)))
    return map_frames(transform(scaled_frames), lambda frame: resize_image(frame, (width, height)))


def sharpen_frames(frames: np.ndarray, sigma: float, amount: float) -> np.ndarray:
    """Apply an unsharp mask: add `amount` times the detail that a Gaussian blur with `sigma` removes."""

    def sharpen_frame(frame: np.ndarray) -> np.ndarray:
        return cv2.addWeighted(frame, 1 + amount, cv2.GaussianBlur(frame, (0, 0), sigma), -amount, 0)

    return map_frames(frames, sharpen_frame)


def _add_noise(frames: np.ndarray, rng: RandomGenerator, std: float) -> np.ndarray:
    noise = std * rng.standard_normal((*frames.shape[:3], 1), np.float32)
    return np.clip(frames + noise + 0.5, 0, 255).astype(np.uint8)


def _blur_frames(frames: np.ndarray, sigma: float) -> np.ndarray:
    return map_frames(frames, lambda frame: cv2.GaussianBlur(frame, (0, 0), sigma))


def _smooth_skin(frames: np.ndarray, sigma: float, edge_contrast: float, strength: float = 1) -> np.ndarray:
    """Simulate a beauty filter: remove detail whose amplitude is below `edge_contrast`, and preserve stronger edges."""
    detail = frames.astype(np.float32) - _blur_frames(frames, sigma)
    weight = np.clip(2 - np.abs(detail) * (2 / edge_contrast), 0, 1)
    return np.clip(frames - strength * detail * weight + 0.5, 0, 255).astype(np.uint8)


def _apply_random_affine(frames: np.ndarray, rng: RandomGenerator) -> np.ndarray:
    """Rotate, zoom, translate and mirror `frames`. Equal seeds give a mask and its frames the same transform."""
    height, width = frames.shape[1:3]
    angle = rng.uniform(-8, 8)
    zoom = rng.uniform(0.88, 1.12)
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), angle, zoom) if rng.random() < 0.5 else np.eye(2, 3)
    matrix[:, 2] += np.round(height * rng.uniform(-0.04, 0.04, 2))
    if rng.random() < 0.5:
        matrix[0] = (0, 0, width - 1) - matrix[0]
    return warp_frames(frames, matrix)


def _draw_overlay(frames: np.ndarray, rng: RandomGenerator) -> np.ndarray:
    """Draw a caption or a round sticker on a copy of `frames`."""
    frames = frames.copy()
    height, width = frames.shape[1:3]
    x, y = ((width, height) * rng.uniform((0, 0.15), (0.7, 0.95))).astype(int).tolist()
    color = (255, 255, 255) if rng.random() < 0.5 else tuple(rng.integers(256, size=3).tolist())
    text = "".join(rng.choice(CAPTION_CHARACTERS, 12))
    font_scale = height * rng.uniform(0.002, 0.006)
    radius = round(height * rng.uniform(0.04, 0.12))
    is_caption = rng.random() < 0.7
    origin = (x - height // 4, y)
    for frame in frames:
        if is_caption:
            cv2.putText(frame, text, origin, cv2.FONT_HERSHEY_DUPLEX, font_scale, (0, 0, 0), 4, cv2.LINE_AA)
            cv2.putText(frame, text, origin, cv2.FONT_HERSHEY_DUPLEX, font_scale, color, 2, cv2.LINE_AA)
        else:
            cv2.circle(frame, (x + radius, y), radius, color, -1, cv2.LINE_AA)
    return frames


def _compress_jpeg(frames: np.ndarray, quality: int) -> np.ndarray:
    def compress_frame(frame: np.ndarray) -> np.ndarray:
        _, encoded = cv2.imencode(".jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, quality])
        return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))

    return map_frames(frames, compress_frame)


def _mix_with_shifted_copies(frames: np.ndarray, rng: RandomGenerator) -> np.ndarray:
    """Simulate frame blending (two copies) or camera shake (up to six copies along one direction)."""
    height = frames.shape[1]
    shift = height * rng.uniform(-0.03, 0.03, 2)
    copy_count = rng.choice([2, 2, 4, 6])
    weights = rng.dirichlet(np.full(copy_count, 4.0))
    mixture = np.zeros(frames.shape, np.float32)
    for fraction, weight in zip(np.linspace(0, 1, copy_count), weights.tolist(), strict=True):
        translation = np.column_stack([np.eye(2), fraction * shift])
        mixture += np.float32(weight) * warp_frames(frames, translation)
    return (mixture + 0.5).astype(np.uint8)


def _simulate_screen_recapture(frames: np.ndarray, rng: RandomGenerator) -> np.ndarray:
    """Simulate a camera that films a screen: an aliased pixel grid, then a different gamma."""
    height, width = frames.shape[1:3]
    rows, columns = np.mgrid[:height, :width].astype(np.float32)
    angle = rng.uniform(-0.15, 0.15)
    frequency = 2 * np.pi / rng.uniform(1.5, 6)
    grid_depth = rng.uniform(0.01, 0.06)
    gamma = rng.uniform(0.7, 1.3)
    grid = np.cos(frequency * (columns + angle * rows)) + np.cos(frequency * (rows - angle * columns))
    gain = (1 - grid_depth * (grid + 2))[..., None].astype(np.float32)
    gamma_table = (255 * np.linspace(0, 1, 256) ** gamma).round().astype(np.uint8)
    return gamma_table[(frames * gain).astype(np.uint8)]


def _drop_frames(frames: np.ndarray, rng: RandomGenerator) -> np.ndarray:
    """Replace random frames with the last retained one, as frame loss or a lower frame rate does."""
    is_retained = rng.random(len(frames)) > rng.uniform(0.2, 0.7)
    return frames[np.maximum.accumulate(np.arange(len(frames)) * is_retained)]


def _transcode_frames(frames: np.ndarray, rng: RandomGenerator) -> np.ndarray:
    """Apply a random resolution, and H.264, JPEG or no compression."""
    scale = rng.uniform(0.4, 1) if rng.random() < 0.35 else 1
    codec_choice = rng.random()
    if codec_choice < 0.35:
        quantizer = int(rng.integers(20, 35))
        return rescale_round_trip(frames, scale, lambda scaled: roundtrip_h264(scaled, quantizer))
    if codec_choice < 0.5:
        quality = int(rng.integers(45, 96))
        return rescale_round_trip(frames, scale, lambda scaled: _compress_jpeg(scaled, quality))
    return rescale_round_trip(frames, scale)


def _augment_shared_video(frames: np.ndarray, rng: RandomGenerator) -> np.ndarray:
    """Augment `frames`. No random value depends on the pixels, so equal seeds give two clips the same transforms."""
    if rng.random() < 0.1:
        frames = _drop_frames(frames, rng)
    if rng.random() < 0.14:
        sigma = rng.uniform(0.8, 4)
        edge_contrast = rng.uniform(6, 40)
        strength = min(rng.uniform(0.5, 1.3), 1)
        frames = _smooth_skin(frames, sigma, edge_contrast, strength)
    if rng.random() < 0.1:
        frames = _mix_with_shifted_copies(frames, rng)
    if rng.random() < 0.08:
        frames = sharpen_frames(frames, sigma=rng.uniform(0.8, 2.5), amount=rng.uniform(0.3, 1.2))
    if rng.random() < 0.06:
        frames = _simulate_screen_recapture(frames, rng)
    frames = jitter_color(frames, rng, strength=0.3)
    is_low_light = rng.random() < 0.08
    if is_low_light:
        frames = (frames * np.float32(rng.uniform(0.2, 0.6))).astype(np.uint8)
    if rng.random() < 0.12:
        frames = _blur_frames(frames, sigma=rng.uniform(0.4, 1.2))
    noise_probability = 0.7 if is_low_light else 0.1
    if rng.random() < noise_probability:
        frames = _add_noise(frames, rng, std=rng.uniform(1, 5))
    if rng.random() < 0.12:
        frames = _draw_overlay(frames, rng)
    return _transcode_frames(frames, rng)


def _augment_shared_mouth(frames: np.ndarray, rng: RandomGenerator) -> np.ndarray:
    if rng.random() < 0.4:
        return rescale_round_trip(frames, scale=rng.uniform(0.4, 1))
    return frames


def _augment_shared_landmarks(points: np.ndarray, rng: RandomGenerator) -> np.ndarray:
    """Resample `points` at irregular times, as another frame rate or frame loss does, and add the mesh's jitter."""
    frame_count = len(points)
    positions = np.arange(frame_count) + rng.uniform(-0.5, 0.5, frame_count) * rng.integers(2)
    is_dropped = rng.random(frame_count) < rng.uniform(0, 0.15)
    positions = np.clip(positions - is_dropped, 0, frame_count - 1)
    lower_indices = positions.astype(int)
    upper_indices = np.minimum(lower_indices + 1, frame_count - 1)
    weights = (positions % 1).astype(np.float32)[:, None, None]
    resampled = (1 - weights) * points[lower_indices] + weights * points[upper_indices]
    jitter_std = rng.uniform(0, 0.001)
    return resampled + jitter_std * rng.standard_normal(points.shape, np.float32)


def augment_sharing(inputs: Inputs, rng: RandomGenerator) -> Inputs:
    """Simulate the effects of phones, messaging apps and video calls on each of `inputs`."""
    transforms = {
        "video": _augment_shared_video,
        "mouth": _augment_shared_mouth,
        "audio": augment_shared_audio,
        "landmarks": _augment_shared_landmarks,
    }
    affine_seed, *seeds = rng.integers(2**62, size=1 + len(transforms))
    outputs = {
        name: _apply_random_affine(array, np.random.default_rng(affine_seed))
        for name, array in inputs.items()
        if name in SPATIAL_INPUTS
    }
    for (name, transform), seed in zip(transforms.items(), seeds, strict=True):
        if name in inputs:
            outputs[name] = transform(outputs.get(name, inputs[name]), np.random.default_rng(seed))
    return outputs


def augment_beauty(inputs: Inputs, rng: RandomGenerator) -> Inputs:
    """With probability 0.25, apply a strong beauty filter, sometimes followed by high-quality compression."""
    if "video" not in inputs or rng.random() >= 0.25:
        return inputs
    frames = _smooth_skin(inputs["video"], sigma=rng.uniform(0.8, 3.5), edge_contrast=rng.uniform(20, 80))
    if rng.random() < 0.6:
        frames = roundtrip_h264(frames, int(rng.integers(10, 22)))
    return inputs | {"video": frames}


def reencode_inputs(inputs: Inputs) -> Inputs:
    """Compress the video and audio of `inputs` to about the quality of a video call."""
    outputs = dict(inputs)
    if "video" in inputs:
        outputs["video"] = rescale_round_trip(inputs["video"], 0.75, lambda scaled: roundtrip_h264(scaled, 31))
    if "audio" in inputs:
        outputs["audio"] = roundtrip_audio_codec(inputs["audio"], "libopus", 24_000)
    return outputs


def augment_conference(inputs: Inputs, rng: RandomGenerator) -> Inputs:
    """Apply SHIELD-V's augmentation: downscaling, blur and noise, with the same parameters for every frame."""
    frames = inputs["video"]
    if rng.random() < 0.5:
        frames = rescale_round_trip(frames, scale=rng.uniform(0.5, 1))
    if rng.random() < 0.25:
        frames = _blur_frames(frames, sigma=rng.uniform(0.3, 1))
    if rng.random() < 0.25:
        frames = _add_noise(frames, rng, std=rng.uniform(1, 5))
    return inputs | {"video": frames}


def augment_flips(inputs: Inputs, rng: RandomGenerator) -> Inputs:
    """Apply TruthLens's augmentation: flips on both axes, a rotation of up to 10° and color jitter."""
    row_step = rng.choice([1, -1])
    column_step = rng.choice([1, -1])
    image = inputs["image"][::row_step, ::column_step]
    size = len(image)
    center = (size / 2 - 0.5, size / 2 - 0.5)
    rotation = cv2.getRotationMatrix2D(center, rng.uniform(-10, 10), 1)
    image = cv2.warpAffine(image, rotation, (size, size), flags=cv2.INTER_NEAREST, borderMode=cv2.BORDER_REFLECT)
    return {"image": jitter_color(image[None], rng, strength=0.15)[0]}


@cache
def _build_camera_transforms() -> torch.nn.Module:
    from kornia import augmentation as K

    return torch.nn.Sequential(
        K.RandomHorizontalFlip(),
        K.RandomRotation(15.0),
        K.ColorJitter(0.2, 0.2, 0.2, 0.05, p=0.5),
        K.RandomGaussianBlur((5, 5), (0.1, 1.5), p=0.3),
        K.RandomGaussianNoise(std=0.02, p=0.3),
        K.RandomPerspective(0.2, p=0.3),
        K.RandomElasticTransform(kernel_size=(31, 31), sigma=(12.0, 12.0), p=0.2),
        K.RandomSharpness(0.5, p=0.3),
    )


def augment_camera(inputs: Inputs, rng: RandomGenerator) -> Inputs:
    """Apply the anti-spoofing ViT's augmentation with Kornia: lighting, pose, blur and lens distortion."""
    images = torch.from_numpy(inputs["image"]).permute(2, 0, 1)[None] / 255
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(rng.integers(2**62)))
        images = _build_camera_transforms()(images)
    pixels = 255 * images[0].permute(1, 2, 0)
    return {"image": pixels.round().clamp(0, 255).byte().numpy()}


AugmentationName = Literal["none", "sharing", "beauty", "conference", "flips", "camera"]
# Maps each name to its function and to the stream that a detector must read to use it.
AUGMENTATIONS: dict[str, tuple[Callable[[Inputs, RandomGenerator], Inputs], str | None]] = {
    "none": (lambda inputs, _: inputs, None),
    "sharing": (augment_sharing, "video"),
    "beauty": (augment_beauty, "video"),
    "conference": (augment_conference, "video"),
    "flips": (augment_flips, "image"),
    "camera": (augment_camera, "image"),
}
