"""Notices on how the model and the images were interpreted."""

from ..errors import format_option
from ..inputs.images.image_set import DecodeLog
from .context import StudyContext, get_bfloat16_skip_reason
from .extras import has_input_gradient

type Logs = list[tuple[list[str], DecodeLog]]  # each with the names of its set's images

MAX_HIDDEN_FRACTION = 0.05  # of the parameters, in layers without filters


def get_skipped_files(logs: Logs) -> dict[str, str]:
    """File name -> reason."""
    reasons: dict[str, str] = {}
    for names, log in logs:
        paged = dict.fromkeys(log.multipage, "only its first page or frame is read")
        reasons |= {names[index]: reason for index, reason in (log.skipped | paged).items()}
    return reasons


def get_notices(context: StudyContext, logs: Logs) -> list[str]:
    """They name no file or directory."""
    settings, info, task = context.settings, context.network.info, context.network.task
    notices = list(context.data.notices)
    if settings.precision != context.precision:
        reason = get_bfloat16_skip_reason(task)
        notices.append(f"The precision is float32, not bfloat16, because {reason}.")
    if task.is_assumed:
        notices.append(
            "Nothing says that the model's bare outputs are class scores, so they are shown "
            f"as plain values. If they are logits, pass {format_option('head', 'softmax')} or "
            f"{format_option('head', 'sigmoid')}."
        )
    hidden = info.graph.sequence_parameter_count / info.parameter_count if info.graph else 0
    if hidden > MAX_HIDDEN_FRACTION:
        notices.append(
            f"Not shown: {min(hidden, 0.99):.0%} of the parameters lie in layers that work on "
            "a sequence, such as attention, and have no filters. Only the convolutions are "
            f"shown, and heat maps are made at {context.layers.heatmap.output_name}."
        )
    if rotated_count := len({names[index] for names, log in logs for index in log.exif_transposed}):
        notices.append(
            f"EXIF tags turned {rotated_count:,} of the images upright, as OpenCV would. Keras' "
            "loaders leave them as stored, so its predictions for those differ."
        )
    black, white = context.data.main.images.pixel_range or (0, 255)
    if (black < 0 or white > 255) and not settings.pixel_range:
        notices.append(
            f"Images of more than 8 bits are read with {black:g} as black and {white:g} as "
            f"white; {format_option('pixel_range')} sets that."
        )
    if settings.extras and not has_input_gradient(context):
        notices.append(
            "The preprocessing function does not work on tensors, so no gradient reaches "
            "the pixels: there is no activation maximisation and no map of pixel gradients."
        )
    return notices
