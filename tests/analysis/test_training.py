import keras
import numpy as np
import pytest
from helpers import make_colour_images, read_study, save_class_directories

from convatlas.inputs.models.sources import resolve_model_source
from convatlas.network.training.augment import augment_batch
from convatlas.network.training.fast import FastTrainer
from convatlas.settings import StudySettings


def read_training_record(model, directory):
    return resolve_model_source(StudySettings(model=model), directory).training_record


@pytest.mark.slow
def test_two_epochs_reach_the_recorded_accuracy(cifar, tmp_path, cli):
    with np.load(cifar / "cifar10-holdout.npz") as arrays:
        np.savez(tmp_path / "part.npz", **{key: values[::10] for key, values in arrays.items()})
    cli("train", tmp_path / "part.npz", "--out", tmp_path / "net.keras", "--epochs", 2)
    record = read_training_record("net.keras", tmp_path)
    with np.load(tmp_path / "part.npz") as arrays:
        probabilities = keras.models.load_model(tmp_path / "net.keras")(arrays["x_test"])
        accuracy = np.mean(np.argmax(probabilities, 1) == arrays["y_test"].ravel())
    assert accuracy > 0.45
    assert record["history"][-1]["test_accuracy"] == pytest.approx(accuracy, abs=0.005)
    assert (record["training_images"], np.sum(record["confusion"])) == (4500, 500)


@pytest.mark.slow
def test_interrupted_run_resumes_to_identical_weights(project, cli, monkeypatch):
    command, run_epoch = ("train", "images", "--epochs", 3, "--out"), FastTrainer.run_epoch
    cli(*command, "whole.keras")

    def interrupt_third_epoch(self, epoch, batches):
        if epoch == 2:
            raise KeyboardInterrupt
        return run_epoch(self, epoch, batches)

    with monkeypatch.context() as patch:
        patch.setattr(FastTrainer, "run_epoch", interrupt_third_epoch)
        cli(*command, "resumed.keras", fails=True)
    assert not (project / "resumed.keras").exists()
    assert "Resuming after epoch 2" in cli(*command, "resumed.keras").err
    uninterrupted, resumed = (
        keras.models.load_model(f"{name}.keras") for name in ("whole", "resumed")
    )
    np.testing.assert_equal(uninterrupted.get_weights(), resumed.get_weights())


@pytest.mark.slow
def test_build_trains_the_model_once(project, cli):
    save_class_directories(project / "many", *make_colour_images(100))
    config = '[[study]]\nmodel = "net.keras"\nimages = "images"\ncircuits = false\n'
    config += '[study.train]\ndata = "many"\nrecipe = "classic"\nepochs = 6\n'
    (project / "atlas.toml").write_text(config)
    assert "Epoch 6 of 6" in cli("build").err
    assert read_study()["accuracy"] > 0.9
    assert "reconstruction" in (project / "atlas/site/net/learns.html").read_text()
    assert "Epoch" not in cli("build").err
    (project / "atlas.toml").write_text(config + "seed = 1")
    assert "settings that differ" in cli("build", fails=True).message


@pytest.mark.slow
def test_bundled_model_matches_its_recorded_accuracy(cifar, cli, tmp_path):
    options = ("--layers", "conv6", "--photos", "none")
    cli("report", "cifar10-cnn", cifar / "cifar10.npz", "--out", tmp_path, *options)
    recorded = read_training_record("cifar10-cnn", tmp_path)["history"][-1]["test_accuracy"]
    assert read_study(tmp_path)["accuracy"] == pytest.approx(recorded, abs=0.002)


def test_augmentation_without_shift_or_cutout_only_flips():
    images = make_colour_images(1)[0]
    actual = augment_batch(images, np.array([True, False, False]), 0, 0, np.random.default_rng(0))
    np.testing.assert_array_equal(actual, [images[0, :, ::-1], *images[1:]])
