"""`ArrayOps` for TensorFlow."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ...backend import ArrayOps


def _compute_max(x: tf.Tensor, axis: Any, keepdims: bool = False) -> tf.Tensor:
    if axis == 2 and x.shape.rank == 4 and not keepdims:
        # Pooling has a faster kernel than a reduction over a middle axis.
        return tf.nn.max_pool2d(x, (1, x.shape[2]), (1, x.shape[2]), "VALID")[:, :, 0]
    return tf.reduce_max(x, axis, keepdims)


def _gather_batch(x: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """As one flat gather: with `batch_dims`, tracing circuits takes half as long again."""
    starts = tf.range(tf.shape(indices, indices.dtype)[0]) * x.shape[1]
    rows = tf.reshape(starts, (-1, *[1] * (indices.shape.rank - 1))) + indices
    return tf.gather(tf.reshape(x, (-1, *x.shape[2:])), rows)


def _run_loop(count: int, body: Callable[..., Any], state: Sequence[tf.Tensor]) -> Any:
    def run_step(index: tf.Tensor, *values: tf.Tensor) -> Any:
        pairs = zip(body(index, *values), state, strict=True)
        return index + 1, *(tf.ensure_shape(new, old.shape) for new, old in pairs)

    return tf.while_loop(lambda index, *_: index < count, run_step, (0, *state))[1:]


TENSORFLOW_OPS = ArrayOps(
    argmax=tf.argmax,
    argwhere=tf.where,
    asarray=tf.convert_to_tensor,
    astype=tf.cast,
    clip=tf.clip_by_value,
    concat=tf.concat,
    max=_compute_max,
    maximum=tf.maximum,
    mean=tf.reduce_mean,
    permute_dims=tf.transpose,
    reshape=tf.reshape,
    roll=tf.roll,
    round=tf.round,
    sqrt=tf.sqrt,
    stack=tf.stack,
    sum=tf.reduce_sum,
    vecdot=lambda a, b: tf.reduce_sum(a * b, -1),
    where=tf.where,
    zeros_like=tf.zeros_like,
    gather=tf.gather,
    batch_gather=_gather_batch,
    top_k=lambda x, k: tf.math.top_k(x, k).indices,
    sigmoid=tf.sigmoid,
    log_softmax=tf.nn.log_softmax,
    irfft2=lambda real, imaginary, size: tf.signal.irfft2d(tf.complex(real, imaginary), size),
    map=lambda function, rows, result_count: tf.map_fn(
        function, rows, fn_output_signature=[tf.float32] * result_count, parallel_iterations=1
    ),
    fori_loop=_run_loop,
)
