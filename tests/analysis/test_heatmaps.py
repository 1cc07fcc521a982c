"""Attribution methods, compared with their papers' formulas, identities and planted features."""

from dataclasses import replace
from itertools import combinations

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import make_colour_images, make_colour_model, read_study
from keras import layers
from model_reference import make_noise, open_context, perturb_weights
from PIL import Image
from scipy import special, stats

import convatlas
from convatlas.analysis.budget import LAPTOP_OPERATIONS_PER_MINUTE
from convatlas.analysis.heatmaps import faithfulness, methods
from convatlas.analysis.heatmaps.attribution import AttributionContext, create_contexts
from convatlas.analysis.heatmaps.gradients import Gradients
from convatlas.analysis.heatmaps.methods import METHODS, Method
from convatlas.analysis.heatmaps.resampling import FULL_EXTENT
from convatlas.drawing import heatmaps
from convatlas.inputs.images.loading import load_images
from convatlas.publish.export import BuildReader


def compute_contexts(model, pixels, top_k=None):
    """One `AttributionContext` per image, at the default heat-map layer."""
    study = open_context(model, pixels)
    gradients = Gradients(study.network, [study.layers.heatmap], top_k)
    return [context for (context,) in create_contexts(gradients, pixels)]


def randomize_weights(gradients):
    return replace(gradients, network=gradients.network.with_random_weights())


def build_flatten_model(stride):
    """Its head's gradients have both signs, and differ by position, filter and class."""
    keras.utils.set_random_seed(0)
    body = [layers.Rescaling(1 / 64, -2), layers.Conv2D(6, stride, stride, activation="relu")]
    head = [layers.Flatten(), layers.Dense(8, "tanh"), layers.Dense(3)]
    return perturb_weights(keras.Sequential([keras.Input((32, 32, 3)), *body, *head]))


def compute_reference_gradient(model, image, target):
    """A `build_flatten_model`'s activation, and the gradient of logit `target` for it."""
    with tf.GradientTape() as tape:
        outputs = [model.layers[1].output, model.outputs[0]]
        activation, logits = keras.Model(model.inputs[0], outputs)(np.float32(image[None]))
        logit = logits[0, target]
    return activation[0].numpy(), tape.gradient(logit, activation)[0].numpy()


def build_blob_detector(*body, size=(64, 48), head=None):
    """The logit of class 1 is proportional to the mean of the red channel."""
    head = head or layers.Dense(2, "softmax")
    model_layers = [layers.Rescaling(1 / 255), *body, layers.GlobalAveragePooling2D(), head]
    model = keras.Sequential([keras.Input((*size, 3)), *model_layers])
    for layer in body:
        if layer.weights:
            kernel = np.zeros(layer.kernel.shape)
            kernel[:, :, 0, 0] = 1 / np.prod(layer.kernel_size)
            layer.kernel.assign(kernel)
    head.kernel.assign(np.full((1, 1), 3000) * np.eye(2)[1, -head.units :])
    return model


def create_conv(*shape, **options):
    return layers.Conv2D(1, *shape, activation="relu", **options)


def compute_centroid(values):
    weights = np.maximum(values - 0.5 * values.max(), 0)
    return (np.indices(values.shape) * weights).sum((1, 2)) / weights.sum() + 0.5


def test_cams_match_closed_form_values():
    activation = np.array([[[2.0, 1.0], [2.0, 4.0]]])
    gradient = np.array([[[[5.0, -4.0], [-3.0, 1.0]]]])
    context = AttributionContext(None, None, None, activation, gradient, FULL_EXTENT, None, None)
    # Grad-CAM++ weights: g**3 / (2 * g**2 + sum(activation) * g**3) for each positive gradient g.
    first_weight, second_weight = 5 / (2 + 4 * 5), 1 / (2 + 5 * 1)
    expected = {
        "mean_activation": [1.5, 3],
        "gradcam": [0.5, 0],  # weights 1 and -1.5
        "gradcam_plus_plus": activation[0] @ [first_weight, second_weight],
        "hirescam": [6, 0],  # 10 - 4, and -6 + 4 rectified
        "layercam": [10, 4],  # without the terms of the negative gradients
    }
    for name, values in expected.items():
        np.testing.assert_allclose(
            METHODS[name].compute(context), [[values]], atol=1e-6, err_msg=name
        )


def test_gradient_cams_match_their_formulas_on_the_keras_model():
    model, pixels = build_flatten_model(stride=4), make_noise((32, 32, 3), 2)
    for image, context in zip(pixels, compute_contexts(model, pixels), strict=True):
        assert sorted(context.targets) == [0, 1, 2]
        for rank, target in enumerate(context.targets):
            activation, gradient = compute_reference_gradient(model, image, target)
            weights = {
                "gradcam": gradient.mean((0, 1)),
                "hirescam": gradient,
                "layercam": np.maximum(gradient, 0),
            }
            expected = {
                name: np.maximum((w * activation).sum(-1), 0) for name, w in weights.items()
            }
            for name, other in combinations(expected, 2):
                assert np.abs(expected[name] - expected[other]).max() > 0.01
            for name, values in expected.items():
                actual = METHODS[name].attribute(context)[rank]
                np.testing.assert_allclose(actual, values, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("filter_count", [6, 3])
def test_scorecam_weights_each_filter_by_its_masked_logit(filter_count):
    model, pixels = build_flatten_model(stride=4), make_noise((32, 32, 3), 1)
    (context,) = compute_contexts(model, pixels)
    activation, _ = compute_reference_gradient(model, pixels[0], 0)
    activation = activation[..., np.argsort(activation.var((0, 1)))[-filter_count:]]
    normalized = (activation - activation.min((0, 1))) / np.ptp(activation, (0, 1))
    masks = np.moveaxis(tf.image.resize(normalized, (32, 32), "bilinear"), -1, 0)[..., None]
    logits = model(masks * pixels + (1 - masks) * 128).numpy()
    weights = special.softmax(logits[:, context.targets], axis=0)  # [filter, target]
    assert (np.ptp(weights, 0) > 0.02).all()
    expected = np.einsum("rcf,ft->trc", activation, weights)
    np.testing.assert_allclose(methods.compute_scorecam(context, filter_count), expected, atol=1e-5)


def test_pink_overlay_is_alpha_blended():
    photo, values = np.full((8, 8, 3), 100, np.uint8), np.full((2, 2), 5.0)
    overlay = heatmaps.HeatMaps(values[None], [5], FULL_EXTENT, FULL_EXTENT, "pink").render_overlay(
        photo, 0.8
    )
    assert (overlay == [224, 20, 122]).all()  # 0.8 * (255, 0, 128) + 0.2 * 100
    assert not heatmaps.normalize_map(0 * values, 0).any()


def test_colormaps_have_monotonic_lightness():
    for colormap in heatmaps.COLORMAPS:
        lightness = heatmaps.apply_colormap(np.linspace(0, 1, 32), colormap)[:, :3] @ [
            0.2126,
            0.7152,
            0.0722,
        ]
        assert (np.diff(lightness) > 0).all()


def test_integrated_gradients_satisfy_completeness():
    tiles = load_images("demo:tiles", None).array[100::900]
    for context in compute_contexts("cifar10-cnn", tiles):
        baseline_logits = context.network.compute_logits(np.zeros((1, 32, 32, 3)))[0]
        logit_delta = (context.logits - baseline_logits)[context.targets]
        np.testing.assert_allclose(
            methods.compute_integrated_gradients(context).sum((1, 2)), logit_delta, rtol=0.02
        )


def test_smoothgrad_without_noise_equals_input_gradient():
    model, pixels = make_colour_model(), make_colour_images(1)[0]
    context = compute_contexts(model, pixels)[0]
    with tf.GradientTape() as tape:
        tape.watch(image := tf.constant(pixels[:1], tf.float32))
        pooled = keras.Model(model.inputs, model.layers[-2].output)([image])
        logit = (pooled @ model.layers[-1].kernel)[0, context.targets[0]]
    expected = np.abs(tape.gradient(logit, image)[0]).sum(-1)
    np.testing.assert_allclose(methods.compute_smoothgrad(context, 2, 0)[0], expected, atol=1e-7)


CONV_STACKS = {
    "valid": lambda: [create_conv(9), create_conv(7, strides=2), create_conv(3)],
    "same, even and strided": lambda: [create_conv(4, 2, "same"), create_conv(2, 2, "same")],
    "padded on one side": lambda: [layers.ZeroPadding2D(((12, 0), (0, 12))), create_conv(3, 3)],
    "cropped": lambda: [
        layers.Cropping2D(((10, 0), (2, 6))),
        create_conv(3),
        layers.AveragePooling2D(2),
        create_conv(1),
    ],
}


@pytest.mark.parametrize("body", CONV_STACKS)
def test_maps_are_centered_on_planted_blob(body):
    pixels = np.zeros((1, 64, 48, 3), np.uint8)
    pixels[0, 19:27, 27:35, 0] = 255
    (context,) = compute_contexts(build_blob_detector(*CONV_STACKS[body]()), pixels)
    assert context.targets[0] == 1
    maps = faithfulness.compute_pixel_maps(context, include_slow=True)
    # The input gradient is uniform, and the grey occluder adds red to a black background.
    del maps["smoothgrad"], maps["occlusion"]
    for name, values in maps.items():
        np.testing.assert_allclose(compute_centroid(values), (23, 31), atol=1, err_msg=name)


def test_occlusion_localizes_planted_blob():
    pixels = np.full((1, 64, 48, 3), 128, np.uint8)
    pixels[0, 19:27, 27:35, 0] = 255
    (context,) = compute_contexts(build_blob_detector(create_conv(3, padding="same")), pixels)
    np.testing.assert_allclose(
        compute_centroid(methods.compute_occlusion(context)[0]), (23, 31), atol=2
    )


@pytest.mark.parametrize("head", [(2, "softmax"), (1, "sigmoid")])
def test_cams_are_correct_for_saturated_output(head):
    pixels = np.zeros((1, 64, 48, 3), np.uint8)
    pixels[0, 19:27, 27:35, 0] = 255
    model = build_blob_detector(create_conv(3, padding="same"), head=layers.Dense(*head))
    assert model(pixels)[0, -1] == 1
    (context,) = compute_contexts(model, pixels)
    for name in ("gradcam", "gradcam_plus_plus", "hirescam", "layercam"):
        positive_map, negative_map = METHODS[name].compute(context)
        np.testing.assert_allclose(compute_centroid(positive_map), (23, 31), atol=0.1)
        assert not negative_map.any()


@pytest.mark.parametrize("resize", ["stretch", "crop", "pad"])
def test_overlay_is_aligned_on_exif_rotated_non_square_photo(resize, tmp_path):
    photo = np.zeros((300, 600, 3), np.uint8)
    photo[90:130, 330:370, 0] = 255
    (exif := Image.Exif())[274] = 6
    Image.fromarray(np.rot90(photo)).save(file := tmp_path / "wide.jpg", exif=exif, quality=95)
    model, output_directory = (
        build_blob_detector(create_conv(5), create_conv(3, 2), size=(64, 64)),
        tmp_path / "atlas",
    )
    convatlas.report(
        model, file, output_directory, photos=file, resize=resize, alpha=1, name="blob"
    )
    assert read_study(output_directory)["photos"][0]["predictions"][0]["index"] == 1
    study_directory = output_directory / "site_src" / "blob"
    for overlay in (
        Image.open(study_directory / "pictures" / "photo-0-mean_activation.jpg"),
        BuildReader(output_directory).render_heatmap("wide.jpg", "mean_activation"),
    ):
        np.testing.assert_allclose(
            compute_centroid(np.asarray(overlay.convert("L"))), (110, 350), atol=5
        )


def test_deletion_insertion_ranks_localizing_maps_above_baselines():
    pixels = np.full((12, 64, 48, 3), 128, np.uint8)
    for index, image in enumerate(pixels):
        image[3 + 4 * index : 11 + 4 * index, 2:10, 0] = 255
    model = build_blob_detector(create_conv(1))
    model.layers[-1].bias.assign([0, -3000 * 128 / 255 - 15])
    contexts = compute_contexts(model, pixels, top_k=1)
    randomized = randomize_weights(contexts[0].gradients)
    assessments = [
        faithfulness.assess_methods(c, randomized, seed) for seed, c in enumerate(contexts)
    ]
    ranking = faithfulness.rank_methods(assessments)
    rows = {row.method: row for row in ranking.methods}
    # The blob is 2% of the image, so the first step (10% of the pixels) covers it.
    assert rows["hirescam"].deletion == pytest.approx(0.05, abs=0.01)
    assert rows["hirescam"].insertion == pytest.approx(0.95, abs=0.01)
    assert rows["hirescam"].beaten_baselines == ["centre", "random"] and ranking.has_enough_images
    assert rows["centre"].score < 0
    small_ranking = faithfulness.rank_methods(assessments[:3])
    assert not small_ranking.has_enough_images and not any(
        row.beaten_baselines for row in small_ranking.methods
    )


def test_weight_randomization_flags_only_a_weight_independent_method(monkeypatch):
    brightness = Method(
        "Brightness", lambda context: context.pixels.mean(-1)[None], is_pixel_level=True
    )
    monkeypatch.setitem(METHODS, "brightness", brightness)
    model, pixels = build_flatten_model(stride=1), make_noise((32, 32, 3), 3)
    contexts = compute_contexts(model, pixels, top_k=1)
    randomized = randomize_weights(contexts[0].gradients)
    assessments = [
        faithfulness.assess_methods(c, randomized, 0, include_slow=False) for c in contexts
    ]
    rows = {row.method: row for row in faithfulness.rank_methods(assessments).methods}
    assert (
        rows["brightness"].similarity == pytest.approx(1) and rows["brightness"].fails_sanity_check
    )
    assert not rows["hirescam"].fails_sanity_check

    # The same randomisation in Keras: seeded Gaussian kernels of equal standard deviation.
    random_model, rng = keras.models.clone_model(model), np.random.default_rng(0)
    random_model.set_weights(
        [
            rng.standard_normal(w.shape, np.float32) * w.std() if w.ndim > 1 else w
            for w in model.get_weights()
        ]
    )
    for image, context, assessment in zip(pixels, contexts, assessments, strict=True):
        pairs = (
            compute_reference_gradient(m, image, context.targets[0]) for m in (model, random_model)
        )
        maps = [np.maximum((a * gradient).sum(-1), 0).ravel() for a, gradient in pairs]
        expected = stats.spearmanr(*maps).statistic
        assert assessment.similarity["hirescam"] == pytest.approx(expected, abs=1e-3)


def test_small_budget_ranks_only_single_pass_methods(tmp_path):
    model, (pixels, _) = make_colour_model(), make_colour_images()
    minutes = 14_000 * open_context(model, pixels).network.info.cost / LAPTOP_OPERATIONS_PER_MINUTE
    convatlas.report(model, pixels, tmp_path, extras=True, budget=minutes)
    ranking = read_study(tmp_path)["trust"]
    assert (ranking["enough"], len(ranking["methods"])) == (False, len(METHODS) + 2)
    assert (ranking["quick"]["enough"], len(ranking["quick"]["methods"])) == (True, 7)
    page = (tmp_path / "site/colours/trust.html").read_text()
    assert "too few to tell the methods apart" in page and "scores best" in page


def test_rank_correlation():
    values = np.random.default_rng(0).random((32, 32))
    assert faithfulness.compute_rank_correlation(values, values**3) == pytest.approx(1, abs=1e-3)
    assert faithfulness.compute_rank_correlation(values, -values) == pytest.approx(-1, abs=1e-3)
    assert faithfulness.compute_rank_correlation(values, 0 * values) == 0
