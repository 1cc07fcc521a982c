"""Each test injects one fault into a model that otherwise has no findings."""

import keras
import numpy as np
import pytest
from helpers import make_colour_images, make_colour_model, read_study
from keras import layers
from model_reference import make_noise, open_context, run_study

import convatlas
from convatlas.analysis.diagnosis.filter_findings import BorderFilters
from convatlas.analysis.diagnosis.robustness import measure_robustness
from convatlas.analysis.filters.activation_maximization import (
    create_canvas,
    maximize_classes,
    maximize_filters,
)

FAULT_KINDS = {"dead-filter", "silent-filter", "duplicate-filters", "label-error", "near-chance"}
PIXELS, LABELS = make_colour_images(120)


def report_faults(model, output_directory, pixels=PIXELS, labels=LABELS, **settings):
    convatlas.report(
        model, pixels, output_directory, labels=labels, photos="none", circuits=False, **settings
    )
    findings = [
        finding
        for finding in read_study(output_directory)["findings"]
        if finding["kind"] in FAULT_KINDS
    ]
    return findings, (output_directory / "site" / "colours" / "findings.html").read_text()


def build_modified_model(modify):
    model = make_colour_model()
    kernel, bias = model.get_layer("second").get_weights()
    modify(kernel, bias)
    model.get_layer("second").set_weights([kernel, bias])
    return model


def disable_filter(kernel, bias):
    bias[4] = -100


def test_clean_model_has_no_faults(tmp_path):
    assert report_faults(make_colour_model(), tmp_path)[0] == []


def test_detects_dead_filter(tmp_path):
    findings, page = report_faults(build_modified_model(disable_filter), tmp_path)
    assert findings == [{"kind": "dead-filter", "layer": "second", "filters": [4]}]
    assert 'href="layer-second.html#filter-4"' in page


def test_inactive_filter_is_silent_not_dead_on_few_images(tmp_path):
    findings, page = report_faults(
        build_modified_model(disable_filter), tmp_path, PIXELS[::9], LABELS[::9]
    )
    assert findings == [{"kind": "silent-filter", "layer": "second", "filters": [4]}]
    assert "does not prove them dead" in page


def test_detects_duplicate_filters(tmp_path):
    def duplicate_filter(kernel, bias):
        kernel[..., 4], bias[4] = 3 * kernel[..., 1], 3 * bias[1]

    (finding,), _ = report_faults(build_modified_model(duplicate_filter), tmp_path)
    assert (finding["kind"], finding["filters"]) == ("duplicate-filters", [1, 4])


def test_detects_flipped_labels(tmp_path):
    labels, flipped = LABELS.copy(), [5, 130, 131, 300]
    labels[flipped] = (labels[flipped] + 1) % 3
    (finding,), _ = report_faults(make_colour_model(), tmp_path, labels=labels)
    assert (finding["kind"], sorted(finding["images"])) == ("label-error", flipped)


def test_permuted_classes_are_near_chance_not_label_errors(tmp_path):
    (finding,), page = report_faults(
        make_colour_model(), tmp_path, labels=(LABELS + 1) % 3, label_order="from-0"
    )
    assert (finding["kind"], finding["accuracy"]) == ("near-chance", 0)
    assert "probably wrong" in page


@pytest.mark.parametrize("size", [3, 5])
def test_detects_border_filter(size):
    conv = layers.Conv2D(2, size, padding="same", activation="relu")
    model = keras.Sequential([keras.Input((32, 32, 3)), conv, layers.Flatten(), layers.Dense(2)])
    kernel = np.zeros(conv.kernel.shape)
    kernel[size // 2 - 1, size // 2, 0], kernel[0, :, :, 1] = size > 3, -1
    kernel[size // 2, size // 2] = 1
    conv.kernel.assign(kernel)
    study = run_study(model, make_noise((32, 32, 3), 40))
    assert study.get_findings(BorderFilters) == [BorderFilters(conv.name, [1])]
    assert study.layers[0].featured_filters == [0]


def test_traces_circuit_through_batch_norm_pooling_and_skip_connection():
    first, branch, last = (layers.Conv2D(3, 1, use_bias=False, name=name) for name in "abc")
    x = layers.ReLU()(first(pixels := keras.Input((8, 8, 3))))
    x = layers.BatchNormalization(epsilon=0, name="norm")(layers.MaxPooling2D()(x))
    x = layers.ReLU()(last(layers.Add()([x, branch(x)])))
    model = keras.Model(pixels, layers.Dense(2)(layers.Flatten()(x)))
    first.kernel.assign(np.eye(3)[None, None])
    model.get_layer("norm").gamma.assign([2, -1, 1])
    branch.kernel.assign(np.diag([0.5, 0, -1])[None, None])  # cancels channel 2's skip connection
    last.kernel.assign(np.ones((1, 1, 3, 3)))
    image = np.full((1, 8, 8, 3), (100, 40, 70), np.uint8)
    circuit = run_study(model, image, layers="a,c").layers[1].circuit
    assert circuit.channel[0].tolist() == [0, 2, 1]
    np.testing.assert_allclose(circuit.contribution[0], [100 * 2 * 1.5, 0, -40], atol=1e-3)


def test_color_model_is_robust_to_blur_and_rotation_but_not_hue():
    network = open_context(make_colour_model(), PIXELS).network
    robustness = measure_robustness(network, PIXELS[::10], LABELS[::10])
    accuracy = {curve.corruption: curve.accuracy for curve in robustness.curves}
    assert robustness.clean_accuracy == 1 and accuracy["blur"] == accuracy["rotation"] == [1] * 4
    assert accuracy["hue"][0] == 1 and accuracy["hue"][2:] == [0, 0]


@pytest.mark.slow
def test_activation_maximization_exceeds_top_patches(cifar):
    with np.load(cifar / "cifar10.npz") as arrays:
        study = run_study("cifar10-cnn", arrays["x_train"][:10_000], circuits=False, photos="none")
    is_stronger, network = [], study.network
    for statistics in study.layers:
        active = np.flatnonzero(~statistics.is_silent)[::4]
        canvas = create_canvas(network.info, statistics.layer, can_crop=True)
        values = maximize_filters(network, canvas, active.tolist()).values
        is_stronger += list(values > np.median(statistics.top.value[active], axis=1))
    assert len(is_stronger) > 100 and np.mean(is_stronger) >= 0.9

    first, second = (maximize_classes(network, [3, 8]) for _ in range(2))
    np.testing.assert_equal(vars(first), vars(second))
    assert first.confidence["plain"].min() > 0.9 < first.confidence["regularised"].min()
