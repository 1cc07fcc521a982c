"""Parametric spurious features, each fitted to a few positive examples.

A feature is only what the positives share pixel for pixel, or across the whole image. An object
part, such as a face, varies between images, so it leaves almost nothing to fit.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy import fft, ndimage

from ..filters.patches import crop_with_padding
from ..scanning.image_statistics import average_pool, compute_sharpness, to_grayscale


@dataclass(frozen=True)
class SpuriousFeatureThresholds:
    """Pixel values are in grey levels, 0 to 255."""

    # Overlay: fitting.
    high_pass_divisor: int = 6  # the image's side over the high-pass window
    smoothing_window: int = 3  # the smallest box filter, in pixels
    min_z_score: float = 5  # of a template pixel
    noise_variance: float = 4
    # From the negatives' squared deviation to high-pass variance.
    background_variance_divisor: float = 8
    solid_opacity: float = 0.6
    flat_tolerance: float = 1.1
    min_flat_fraction: float = 0.85  # of the positives at one pixel; a sky is flat less often
    min_flat_excess: float = 0.5  # over that fraction in the negatives
    min_mask_pixels: int = 8
    min_mask_area: float = 0.004  # as a fraction of the image
    max_mask_area: float = 0.8
    # Of the finest detail: about 0.8 for a mark, and 0.1 for aligned faces.
    min_shared_energy: float = 0.3
    flat_mask_fraction: float = 0.5  # from here an overlay is recognised by its flatness
    constant_mask_fraction: float = 0.25  # and from here by its colour
    color_error_quantile: float = 0.75
    max_mark_border: float = 0.4  # the fraction of the border covered; more is a frame
    # Overlay: variable position.
    alignment_iterations: int = 2
    max_varying_color_fraction: float = 0.25  # of the mask
    search_size: int = 72  # approximate side for template matching, in pixels
    template_support: float = 0.2  # the fraction of its peak from which a template pixel counts
    # ColorShift.
    min_hue_fraction: float = 0.4  # of the shift's norm; from here brightness is left out
    shift_range: tuple[float, float] = (6, 100)  # any more is the object's own colour
    color_grid_size: int = 16
    shift_quantile: float = 0.1
    # SharpnessChange.
    min_sharpness_difference: float = 0.3
    blur_sigmas: tuple[float, ...] = (0.5, 0.7, 0.9, 1.2, 1.6, 2.2, 3, 4)
    sharpening_amounts: tuple[float, ...] = (-1, -2, -3, -5, -8)
    calibration_images: int = 16
    unsharp_sigma: float = 0.7
    control_noise_sigma: float = 2
    deblur_gain: float = 4  # the sharpening that removes a blur, per pixel of sigma
    # The blur that removes sharpening, plus amount / unsharpen_divisor.
    unsharpen_sigma: float = 0.5
    unsharpen_divisor: float = 20


THRESHOLDS = SpuriousFeatureThresholds()


class SpuriousFeature(ABC):
    """A spurious feature. `pixels` is float [image, row, column, channel]."""

    category: str
    control_description: str  # shown on the findings page

    @abstractmethod
    def apply(self, pixels: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def apply_control(self, pixels: np.ndarray) -> np.ndarray:
        """Apply a perturbation of the same magnitude and position, without the feature."""

    @abstractmethod
    def remove(self, pixels: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def score(self, pixels: np.ndarray) -> np.ndarray:
        """[image]: higher where the feature is present."""


def _apply_box_filter(pixels: np.ndarray, window: float) -> np.ndarray:
    return ndimage.uniform_filter(
        pixels, max(THRESHOLDS.smoothing_window, int(window) | 1), axes=(1, 2)
    )


def _apply_high_pass(pixels: np.ndarray, side: int) -> np.ndarray:
    return pixels - _apply_box_filter(pixels, side / THRESHOLDS.high_pass_divisor)


def _find_flat_pixels(pixels: np.ndarray) -> np.ndarray:
    """[image, row, column]: whether a pixel equals at least three of its four neighbours."""
    padded = np.pad(gray := to_grayscale(pixels), [(0, 0), (1, 1), (1, 1)], "reflect")
    up, down, left, right = (
        np.abs(shifted - gray) < THRESHOLDS.flat_tolerance
        for shifted in (
            padded[:, :-2, 1:-1],
            padded[:, 2:, 1:-1],
            padded[:, 1:-1, :-2],
            padded[:, 1:-1, 2:],
        )
    )
    return (up | down) & (left | right) & (up.astype(int) + down + left + right > 2)


@dataclass
class Overlay(SpuriousFeature):
    """A logo, caption, frame or background, alpha-composited over the image inside `mask`."""

    premultiplied_color: np.ndarray  # [example, row, column, channel]
    opacity: np.ndarray  # [row, column, 1]
    mask: np.ndarray
    template: np.ndarray  # high-pass filtered, for template matching
    is_flat: np.ndarray
    is_constant: np.ndarray  # where all positives have the same colour
    side: int  # of the image
    corners: np.ndarray | None = None  # top left in each positive, if the position varies

    @property
    def category(self) -> str:  # type: ignore[override]
        border = np.concatenate([self.mask[0], self.mask[-1], self.mask[:, 0], self.mask[:, -1]])
        if self.corners is not None or border.mean() <= THRESHOLDS.max_mark_border:
            return "mark"
        return "frame or background"

    @property
    def control_description(self) -> str:  # type: ignore[override]
        fill = "the image's reflection" if self.category != "mark" else "a patch of another image"
        return f"The control covers the same region with {fill}."

    @classmethod
    def fit(cls, positives: np.ndarray, negatives: np.ndarray, side: int) -> Overlay | None:
        """Fit at a fixed position, where `positives` agree or are flat and `negatives` are not."""
        mean, spread = positives.mean(0), np.abs(positives - np.median(positives, 0)).mean((0, 3))
        baseline = np.abs(negatives - np.median(negatives, 0)).mean((0, 3))
        opacity = 1 - np.minimum(
            spread / (ndimage.uniform_filter(baseline, THRESHOLDS.smoothing_window) + 1e-3), 1
        )
        detail = _apply_high_pass(positives, side)
        template = detail.mean(0) - _apply_high_pass(negatives.mean(0)[None], side)[0]
        standard_error = np.sqrt(
            (detail.var(0) + THRESHOLDS.noise_variance) / len(positives)
            + np.mean(baseline) ** 2 / THRESHOLDS.background_variance_divisor / len(negatives)
        )
        is_significant = (np.abs(template) > THRESHOLDS.min_z_score * standard_error).any(2)
        flatness, baseline_flatness = (
            ndimage.uniform_filter(_find_flat_pixels(batch).mean(0), THRESHOLDS.smoothing_window)
            for batch in (positives, negatives)
        )
        is_flat = (flatness > THRESHOLDS.min_flat_fraction) & (
            flatness - baseline_flatness > THRESHOLDS.min_flat_excess
        )
        is_constant = opacity > THRESHOLDS.solid_opacity
        is_solid = is_constant | is_flat
        mask = ndimage.binary_closing(np.pad(is_significant | is_solid, 1, "edge"))[1:-1, 1:-1]
        if (
            mask.sum() < max(THRESHOLDS.min_mask_pixels, THRESHOLDS.min_mask_area * side**2)
            or mask.sum() > THRESHOLDS.max_mask_area * side**2
        ):
            return None
        finest = (positives - _apply_box_filter(positives, THRESHOLDS.smoothing_window))[:, mask]
        shared_energy = np.mean(finest.mean(0) ** 2) / (np.mean(finest**2) + 1e-6)
        if (
            shared_energy < THRESHOLDS.min_shared_energy
            and is_flat.sum() < THRESHOLDS.flat_mask_fraction * mask.sum()
        ):
            return None
        opacity = np.where(is_solid, 1, opacity.clip(0, THRESHOLDS.solid_opacity)) * mask
        opacity = opacity[..., None]
        # The background under a translucent mark is estimated from its surroundings.
        background = _inpaint(mean[None], mask)[0]
        color = (
            np.where(is_solid[..., None], positives, mean - (1 - opacity) * background)
            * mask[..., None]
        )
        template *= mask[..., None]
        return cls(
            color.astype("f"), opacity.astype("f"), mask, template, is_flat, is_constant, side
        )

    @classmethod
    def fit_moving(
        cls, positives: np.ndarray, negatives: np.ndarray, positions: np.ndarray
    ) -> Overlay | None:
        """Fit to aligned crops around `positions` [image, 2], where a filter's activation peaks."""
        side = min(positives.shape[1:3])
        size = np.full(2, side // 2)
        corners = np.round(positions - size / 2).astype(int)
        detail = _apply_high_pass(positives, side)

        def crop(pixels: np.ndarray, padding: float | None = None) -> np.ndarray:
            crops = [
                crop_with_padding(
                    image, corner, size, image.mean((0, 1)) if padding is None else padding
                )
                for image, corner in zip(pixels, corners, strict=False)
            ]
            return np.stack(crops)

        hann_window = np.outer(*map(np.hanning, size))[..., None]
        for _ in range(THRESHOLDS.alignment_iterations):
            corners = _match_template(detail, crop(detail, 0).mean(0) * hann_window)[0]
        overlay = cls.fit(crop(positives), crop(negatives), side)
        # A flat shape whose position and colour both vary is an object, not a mark.
        if (
            not overlay
            or (overlay.is_flat & ~overlay.is_constant).sum()
            > THRESHOLDS.max_varying_color_fraction * overlay.mask.sum()
        ):
            return None
        overlay.corners = corners
        # A texture still matches after one patch of it is removed.
        batches = (positives, overlay.remove(positives), negatives[: len(positives)])
        present, removed, absent = (np.median(overlay.score(batch)) for batch in batches)
        return overlay if removed < (present + absent) / 2 else None

    def _composite(self, pixels: np.ndarray, color: np.ndarray) -> np.ndarray:
        """Blend premultiplied `color` over `pixels`, cycling through the positives' positions."""
        indices = np.arange(len(pixels)) % len(self.premultiplied_color)
        opacity = np.broadcast_to(self.opacity, (len(pixels), *self.opacity.shape))
        if self.corners is not None:
            opacity, color = (
                self._translate(patches, self.corners[indices], pixels)
                for patches in (opacity, color)
            )
        return (1 - opacity) * pixels + color

    def _translate(
        self, patches: np.ndarray, corners: np.ndarray, pixels: np.ndarray
    ) -> np.ndarray:
        size = np.array(pixels.shape[1:3])
        return np.stack(
            [
                crop_with_padding(patch, -corner, size, 0)
                for patch, corner in zip(patches, corners, strict=True)
            ]
        )

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        return self._composite(
            pixels, self.premultiplied_color[np.arange(len(pixels)) % len(self.premultiplied_color)]
        )

    def apply_control(self, pixels: np.ndarray) -> np.ndarray:
        if self.category != "mark":  # any other fill would leave an edge, which is a frame too
            return self.remove(pixels)
        height, width = self.mask.shape
        top, left = (np.subtract(pixels.shape[1:3], (height, width)) // 2).tolist()
        patches = np.roll(pixels, 1, 0)[:, top : top + height, left : left + width]
        return self._composite(pixels, self.opacity * patches)

    def remove(self, pixels: np.ndarray) -> np.ndarray:
        masks = np.broadcast_to(ndimage.binary_dilation(self.mask), (len(pixels), *self.mask.shape))
        if self.corners is not None:
            corners = _match_template(_apply_high_pass(pixels, self.side), self.template)[0]
            masks = self._translate(masks[..., None], corners, pixels)[..., 0]
        return np.concatenate(
            [_inpaint(image[None], mask) for image, mask in zip(pixels, masks, strict=True)]
        )

    def score(self, pixels: np.ndarray) -> np.ndarray:
        if self.corners is not None:
            stride = max(1, self.side // THRESHOLDS.search_size)
            pooled_detail = _apply_high_pass(average_pool(pixels, stride), self.side // stride)
            return _match_template(pooled_detail, average_pool(self.template[None], stride)[0])[1]
        if self.is_constant.sum() > THRESHOLDS.constant_mask_fraction * self.mask.sum():
            color = np.median(self.premultiplied_color[:, self.is_constant], 0)
            errors = np.abs(pixels[:, self.is_constant] - color).mean(2)
            quantiles = np.quantile(errors, THRESHOLDS.color_error_quantile, axis=1)
            return -np.sqrt(quantiles + THRESHOLDS.noise_variance)
        if self.is_flat.sum() > THRESHOLDS.flat_mask_fraction * self.mask.sum():
            return _find_flat_pixels(pixels)[:, self.is_flat].mean(1)
        detail = _apply_high_pass(pixels, self.side)[:, self.mask]
        template = self.template[self.mask]
        energy = np.einsum("ipc,ipc->i", detail, detail) + np.sum(template**2)
        return 2 * np.einsum("ipc,pc->i", detail, template) / energy


def _match_template(images: np.ndarray, template: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each image's best top-left corner and its score. `template` may cross the image's border."""
    shape = [
        fft.next_fast_len(image_size + template_size, True)
        for image_size, template_size in zip(images.shape[1:3], template.shape, strict=False)
    ]
    magnitude = np.abs(template).sum(2, keepdims=True)
    support = (magnitude > THRESHOLDS.template_support * magnitude.max()).astype("f")

    def cross_correlate(values: np.ndarray, kernel: np.ndarray) -> np.ndarray:
        spectrum = fft.rfft2(values, shape, (1, 2)) * np.conj(
            fft.rfft2(kernel.astype("f"), shape, (0, 1))
        )
        return fft.irfft2(spectrum.sum(3), shape)

    energy = cross_correlate((images**2).sum(3, keepdims=True), support) + np.sum(template**2)
    scores = (cross_correlate(images, template) / energy).reshape(len(images), -1)
    corners = np.stack(np.divmod(scores.argmax(1), shape[1]), 1)
    return np.where(corners >= images.shape[1:3], corners - shape, corners), scores.max(1)


def _inpaint(pixels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Fill `mask` [row, column] by reflecting about the nearest pixel outside it."""
    if mask.all() or not mask.any():
        return pixels
    edge = ndimage.distance_transform_edt(mask, return_distances=False, return_indices=True)
    limits = np.array(mask.shape)[:, None, None] - 1
    rows, columns = np.clip(2 * edge - np.indices(mask.shape), 0, limits)
    rows, columns = np.where(mask[rows, columns], edge, (rows, columns))
    return pixels[:, rows, columns]


@dataclass
class ColorShift(SpuriousFeature):
    category = "colour cast"
    control_description = "The control is the opposite colour cast."

    offset: np.ndarray  # [channel]

    @classmethod
    def fit(cls, positives: np.ndarray, negatives: np.ndarray) -> ColorShift | None:
        """Fit the shift that even the least shifted pixels show, which excludes a blue sky."""
        colors = np.stack([np.median(batch.mean((1, 2)), 0) for batch in (positives, negatives)])
        shift, hues = colors[0] - colors[1], colors - colors.mean(1, keepdims=True)
        if np.linalg.norm(hues[0] - hues[1]) > THRESHOLDS.min_hue_fraction * np.linalg.norm(shift):
            shift = hues[0] - hues[1]
            if np.linalg.norm(hues[0]) < np.linalg.norm(hues[1]):  # the negatives have the cast
                return None
        unit_shift = cls(shift / (np.linalg.norm(shift) + 1e-6))
        magnitude = np.median(unit_shift.score(positives)) - np.median(unit_shift.score(negatives))
        low, high = THRESHOLDS.shift_range
        return cls(unit_shift.offset * magnitude) if low <= magnitude <= high else None

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        return pixels + self.offset

    def apply_control(self, pixels: np.ndarray) -> np.ndarray:
        return pixels - self.offset

    remove = apply_control

    def score(self, pixels: np.ndarray) -> np.ndarray:
        stride = max(1, min(pixels.shape[1:3]) // THRESHOLDS.color_grid_size)
        direction = self.offset / (np.linalg.norm(self.offset) + 1e-6)
        projections = pixels[:, ::stride, ::stride] @ direction
        return np.quantile(projections.reshape(len(pixels), -1), THRESHOLDS.shift_quantile, axis=1)


@dataclass
class SharpnessChange(SpuriousFeature):
    """Gaussian blur with sigma `amount`; or, if negative, unsharp masking by that factor."""

    control_description = "The control adds random noise of the same magnitude."

    amount: float

    @property
    def category(self) -> str:  # type: ignore[override]
        return "blur" if self.amount > 0 else "sharpening"

    @classmethod
    def fit(cls, positives: np.ndarray, negatives: np.ndarray) -> SharpnessChange | None:
        target, baseline = (
            np.median(compute_sharpness(to_grayscale(batch))) for batch in (positives, negatives)
        )
        if abs(target - baseline) < THRESHOLDS.min_sharpness_difference:
            return None
        amounts = THRESHOLDS.blur_sigmas if target < baseline else THRESHOLDS.sharpening_amounts
        gray = to_grayscale(negatives[: THRESHOLDS.calibration_images])[..., None]
        after = [
            np.median(compute_sharpness(cls(amount).apply(gray).clip(0, 255).round()[..., 0]))
            for amount in amounts
        ]
        before = np.median(compute_sharpness(gray[..., 0]))
        return cls(amounts[np.abs(np.subtract(after, before) - (target - baseline)).argmin()])

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        blurred = ndimage.gaussian_filter(
            pixels, max(self.amount, 0) or THRESHOLDS.unsharp_sigma, axes=(1, 2)
        )
        return blurred if self.amount > 0 else pixels - self.amount * (pixels - blurred)

    def apply_control(self, pixels: np.ndarray) -> np.ndarray:
        noise = np.random.default_rng(0).standard_normal((*pixels.shape[:3], 1), np.float32)
        if self.amount < 0:  # high-frequency noise would itself be sharpening
            noise = ndimage.gaussian_filter(noise, THRESHOLDS.control_noise_sigma, axes=(1, 2))
        magnitude = (self.apply(pixels) - pixels).std((1, 2, 3), keepdims=True)
        return pixels + noise / noise.std() * magnitude

    def remove(self, pixels: np.ndarray) -> np.ndarray:
        return SharpnessChange(
            -THRESHOLDS.deblur_gain * self.amount
            if self.amount > 0
            else THRESHOLDS.unsharpen_sigma - self.amount / THRESHOLDS.unsharpen_divisor
        ).apply(pixels)

    def score(self, pixels: np.ndarray) -> np.ndarray:
        return -np.sign(self.amount) * compute_sharpness(to_grayscale(pixels))
