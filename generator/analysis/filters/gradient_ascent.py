"""Optimises an image by gradient ascent (Olah, Mordvintsev and Schubert 2017)."""

from collections.abc import Callable

import numpy as np

from ...backend import ArrayOps, Backend, Tensor

# The square root of the colour covariance of natural photos, as measured for that paper.
COLOR_ROOT = np.array([[0.26, 0.09, 0.02], [0.27, 0.0, -0.05], [0.27, -0.09, 0.03]], np.float32)
COLOR_MATRIX = COLOR_ROOT.T / np.linalg.norm(COLOR_ROOT, axis=0).max()
UNJITTERED_FRACTION = 0.15  # of the steps, at the end, so that the result is tuned in position
# Frequencies above both cutoffs are damped by a second 1/f, or they dominate the shapes.
CUTOFF_CYCLES_PER_PIXEL, CUTOFF_CYCLES_PER_SIDE = 0.05, 3

type Objective = Callable[[Tensor, Tensor], Tensor]  # (pixels, targets) -> [batch]


class PixelParameterization:
    learning_rate = 2.0

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape

    def initialize(self, rng: np.random.Generator) -> np.ndarray:
        return rng.normal(128, 12, self.shape)

    def render(self, xp: ArrayOps, parameters: Tensor) -> Tensor:
        return xp.clip(parameters, 0, 255)


class FourierParameterization:
    """Coefficients scaled by 1/frequency, in a decorrelated colour space."""

    learning_rate = 0.06

    def __init__(self, shape: tuple[int, ...]) -> None:
        height, width, _ = self.shape = shape
        frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
        cycles = np.maximum(frequency, 1 / max(height, width))
        cutoff = max(CUTOFF_CYCLES_PER_PIXEL, CUTOFF_CYCLES_PER_SIDE / max(height, width))
        scale = np.sqrt(height * width) / 4 / cycles * np.minimum(1, cutoff / cycles)
        self._scale = scale.astype(np.float32)

    def initialize(self, rng: np.random.Generator) -> np.ndarray:
        return rng.normal(0, 0.01, (2, self.shape[2], *self._scale.shape))

    def render(self, xp: ArrayOps, parameters: Tensor) -> Tensor:
        scaled = parameters * xp.asarray(self._scale)
        image = xp.permute_dims(xp.irfft2(scaled[:, 0], scaled[:, 1], self.shape[:2]), (0, 2, 3, 1))
        if self.shape[2] == 3:
            image = xp.reshape(image, (-1, 3)) @ xp.asarray(COLOR_MATRIX)
        return 255 * xp.sigmoid(xp.reshape(image, (-1, *self.shape)))


def run_gradient_ascent(
    backend: Backend,
    objective: Objective,
    space: PixelParameterization | FourierParameterization,
    targets: np.ndarray,
    steps: int,
    jitter: int,
    batch_size: int,
) -> np.ndarray:
    """A uint8 image for each target, by Adam. No result depends on the rest of its batch."""
    xp = backend.xp

    def optimize(initial: Tensor, batch: Tensor, shifts: Tensor) -> Tensor:
        def run_step(step: Tensor, parameters: Tensor, mean: Tensor, square: Tensor) -> Tensor:
            def compute_objective(parameters: Tensor) -> Tensor:
                pixels = xp.roll(space.render(xp, parameters), shifts[step], (1, 2))
                return objective(xp.reshape(pixels, (-1, *space.shape)), batch)

            (gradient,) = backend.compute_gradients(compute_objective, [parameters])
            mean, square = 0.9 * mean + 0.1 * gradient, 0.99 * square + 0.01 * gradient**2
            count = xp.astype(step + 1, np.float32)
            update = mean / (1 - 0.9**count) / (xp.sqrt(square / (1 - 0.99**count)) + 1e-12)
            return parameters + space.learning_rate * update, mean, square

        zeros = xp.zeros_like(initial)
        parameters, *_ = xp.fori_loop(steps, run_step, (initial, zeros, zeros))
        return xp.astype(xp.round(space.render(xp, parameters)), np.uint8)

    compiled, images = backend.compile(optimize), []
    shifts = np.random.default_rng(0).integers(-jitter, jitter + 1, (steps, 2), dtype=np.int32)
    shifts[int(steps * (1 - UNJITTERED_FRACTION)) :] = 0
    for start in range(0, len(targets), batch_size):
        batch = targets[start : start + batch_size].astype(np.int32)
        initial = [space.initialize(np.random.default_rng(int(target))) for target in batch]
        images.append(compiled(np.array(initial, np.float32), batch, shifts))
    return np.concatenate(images)
