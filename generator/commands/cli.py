"""The CLI. Commands import lazily, so that --help and argument errors are fast."""

import atexit
import gc
import io
import os
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import errors
from ..errors import AtlasError, GateError
from ..settings import (
    AtlasSettings,
    StudySettings,
    TrainingSettings,
    read_atlas_settings,
    split_comparison_settings,
    validate_settings,
)
from ..terminal import log_message, stage_seconds
from .options import add_setting_options

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)

DEFAULT_OUTPUT_DIRECTORY = Path("atlas")


def _parse_path(text: str) -> Path:
    """Expand a leading ~, which Windows shells do not."""
    return Path(text).expanduser()


OutOption = Annotated[
    Path,
    typer.Option(
        metavar="DIR",
        parser=_parse_path,
        help="Output directory for report.json, the Markdown and site/.",
    ),
]
BuildDirectoryArgument = Annotated[
    Path, typer.Argument(metavar="[DIR]", parser=_parse_path, help="A build's output directory.")
]
ZipOption = Annotated[bool, typer.Option("--zip", help="Also pack the site as DIR/site.zip.")]
TimingsOption = Annotated[bool, typer.Option("--timings", help="Print each stage's duration.")]
FailOnOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KIND,...",
        help="Exit with status 3 on such a finding (e.g. shortcut), or 4 if its check cannot run.",
    ),
]
TitleOption = Annotated[str | None, typer.Option(help="The site's title.")]
ImagesArgument = Annotated[
    str,
    typer.Argument(metavar="IMAGES", help="A directory, file, quoted glob, .npz, or 'cifar10'."),
]
ForceOption = Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")]
ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A .keras, .h5, .onnx or model.json file, a SavedModel, file.py:function, "
        "keras:ResNet50, timm:NAME, or one of cifar10-cnn, vgg19, vgg16, resnet18 and resnet50.",
    ),
]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"convatlas {version('convatlas')}")
        raise typer.Exit


@app.callback()
def handle_global_options(
    _: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Turn a convolutional network and some images into a website of what it learned.

    Start with 'convatlas demo', or 'convatlas report model.keras photos/'.
    """


def _print_result(page: Path, timings: bool) -> None:
    if timings:
        for name, seconds in sorted(stage_seconds.items(), key=lambda item: -item[1]):
            log_message(f"{seconds:7.2f} s  {name}")
    print(f"Open {page}")


def _check_overwrite(path: Path, force: bool) -> None:
    if path.exists() and not force:
        raise AtlasError(f"'{path}' exists. Choose another name, or pass --force to replace it.")


@app.command(epilog="Example: convatlas demo --images cifar10")
def demo(
    out: OutOption = DEFAULT_OUTPUT_DIRECTORY,
    images: Annotated[
        str | None, typer.Option(help="'cifar10', or a local copy of its test set.")
    ] = None,
    offline: Annotated[
        bool, typer.Option("--offline", help="Use the bundled model; do not download VGG16.")
    ] = False,
    make_zip: ZipOption = False,
    timings: TimingsOption = False,
) -> None:
    """Build both articles from the bundled model and images."""
    from .demo import build_demo

    _print_result(build_demo(out, images, offline, make_zip), timings)
    if images:
        print(f"The filters were scanned on real images: {images}.")
    else:
        print(
            "The filters were scanned on tiles of sample photos. "
            "For the real test set: convatlas demo --images cifar10"
        )


@app.command(epilog="Example: convatlas build atlas.toml --zip")
def build(
    config: Annotated[
        Path, typer.Argument(metavar="[CONFIG]", parser=_parse_path, help="A TOML file of studies.")
    ] = Path("atlas.toml"),
    out: OutOption = DEFAULT_OUTPUT_DIRECTORY,
    make_zip: ZipOption = False,
    timings: TimingsOption = False,
    fail_on: FailOnOption = None,
) -> None:
    """Build every study in a config file."""
    atlas = read_atlas_settings(config)
    atlas = validate_settings(
        AtlasSettings, dict(atlas) | {"fail_on": [*atlas.fail_on, *(fail_on or ())]}
    )
    from .building import build_atlas

    _print_result(build_atlas(atlas, config.parent, out, make_zip=make_zip), timings)


@app.command(epilog="Example: convatlas report model.keras photos/ --classes labels.txt --extras")
@add_setting_options()
def report(
    model: ModelArgument,
    images: ImagesArgument,
    out: OutOption = DEFAULT_OUTPUT_DIRECTORY,
    title: TitleOption = None,
    make_zip: ZipOption = False,
    timings: TimingsOption = False,
    fail_on: FailOnOption = None,
    **settings: Any,
) -> None:
    """Build a site for one model and its images."""
    study = validate_settings(StudySettings, {"model": model, "images": images, **settings})
    from .building import build_atlas

    atlas = validate_settings(
        AtlasSettings, {"title": title, "fail_on": fail_on or [], "study": [study]}
    )
    _print_result(build_atlas(atlas, Path(), out, make_zip=make_zip), timings)


@app.command(epilog="Example: convatlas compare v1.keras v2.onnx images/ --new-preprocess torch")
@add_setting_options(sides=("old", "new"))
def compare(
    old: Annotated[str, typer.Argument(metavar="OLD", help="A model, as for report.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="The model to compare with OLD.")],
    images: ImagesArgument,
    out: OutOption = DEFAULT_OUTPUT_DIRECTORY,
    title: TitleOption = None,
    make_zip: ZipOption = False,
    timings: TimingsOption = False,
    fail_on: FailOnOption = None,
    **settings: Any,
) -> None:
    """Show what a new model fixed, broke and changed. --fail-on also accepts 'worse'.

    An option applies to both models. Prefix its name with old- or new- to set it for one.
    """
    sides = split_comparison_settings(
        settings | {"images": images, "old_model": old, "new_model": new}
    )
    studies = [validate_settings(StudySettings, side) for side in sides]
    from .building import build_atlas

    atlas = validate_settings(
        AtlasSettings, {"title": title, "fail_on": fail_on or [], "study": studies}
    )
    _print_result(build_atlas(atlas, Path(), out, make_zip=make_zip, is_comparison=True), timings)


@app.command(epilog="Example: convatlas train cifar10 --out mine.keras --epochs 5")
def train(
    data: Annotated[
        str, typer.Argument(help="'cifar10', its batches, an .npz, or class directories.")
    ],
    out: Annotated[
        Path, typer.Option(metavar="FILE", parser=_parse_path, help="The .keras file to write.")
    ],
    recipe: Annotated[
        str,
        typer.Option(metavar="fast|classic", help="classic reconstructs the original article's."),
    ] = "fast",
    epochs: Annotated[
        int | None, typer.Option(help="Default: 10 for fast, 128 for classic.")
    ] = None,
    seed: Annotated[
        int, typer.Option(help="Seeds the weight initialisation and the shuffling.")
    ] = 0,
    force: ForceOption = False,
) -> None:
    """Train the six-layer network. After an interrupt, the same command resumes."""
    training = validate_settings(
        TrainingSettings, {"data": data, "recipe": recipe, "epochs": epochs, "seed": seed}
    )
    _check_overwrite(out, force)
    from ..study.training import train_model

    record = train_model(training, Path(), out)
    accuracy = record["history"][-1]["test_accuracy"]
    print(f"Wrote {out}: {accuracy:.1%} on {record['test_images']:,} held-out images")


@app.command(epilog="Example: convatlas layers cifar10-cnn")
@add_setting_options("size", "output", "weights", "trust_code")
def layers(model: ModelArgument, **settings: Any) -> None:
    """List a model's layers with their shapes and receptive fields."""
    study = validate_settings(StudySettings, {"model": model, **settings})
    from .layer_table import format_layer_table

    print(format_layer_table(study))


@app.command(
    epilog="Examples: convatlas export --layer conv4 --filter 12 --out wheels.png\n\n"
    "convatlas export --photo cat.jpg --out cat.png"
)
def export(
    out: Annotated[
        Path,
        typer.Option(
            metavar="FILE", parser=_parse_path, help="A .png; or .npz for a photo's raw maps."
        ),
    ],
    directory: BuildDirectoryArgument = DEFAULT_OUTPUT_DIRECTORY,
    study: Annotated[str | None, typer.Option(help="Required if the build has several.")] = None,
    layer: Annotated[str | None, typer.Option(help="The layer of the mosaic or the map.")] = None,
    filter_index: Annotated[
        int | None, typer.Option("--filter", help="The mosaic of this filter of --layer.")
    ] = None,
    photo: Annotated[str | None, typer.Option(help="The heat map of this photo.")] = None,
    method: Annotated[
        str | None, typer.Option(help="Such as gradcam. Default: the site's default method.")
    ] = None,
    class_name: Annotated[
        str | None, typer.Option("--class", help="Default: the top class.")
    ] = None,
    force: ForceOption = False,
) -> None:
    """Save a mosaic or a heat map from a finished build."""
    import numpy as np

    from ..files import write_atomically
    from ..publish.export import BuildReader

    if (photo is None) == (filter_index is None) or (photo is None and layer is None):
        raise AtlasError("Pass either --layer and --filter (a mosaic), or --photo (a heat map).")
    if out.suffix.lower() not in (".png", ".npz" if photo else ".png"):
        raise AtlasError("--out must end in .png, or in .npz for a photo's raw maps.")
    _check_overwrite(out, force)
    saved_build = BuildReader(directory, study)
    with write_atomically(out) as temporary_path:
        if photo is None:
            saved_build.render_mosaic(str(layer), filter_index or 0).save(temporary_path)
        elif out.suffix.lower() == ".npz":
            np.savez(temporary_path, allow_pickle=False, **saved_build.read_raw_maps(photo))
        else:
            saved_build.render_heatmap(photo, method, layer, class_name).save(temporary_path)
    print(f"Wrote {out}")


@app.command(epilog="Example: convatlas serve atlas --port 8080")
def serve(
    directory: BuildDirectoryArgument = DEFAULT_OUTPUT_DIRECTORY,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free port.")] = 8000,
) -> None:
    """Serve a built site on localhost only."""
    from ..publish.site import create_preview_server

    with create_preview_server(directory, port) as server:
        print(f"Open http://127.0.0.1:{server.server_port}/ (Ctrl+C stops)", flush=True)
        server.serve_forever()


@app.command(epilog="Example: convatlas init --install ./vendor/convatlas")
def init(
    directory: Annotated[
        Path, typer.Argument(metavar="[DIR]", parser=_parse_path, help="Your repository.")
    ] = Path(),
    install: Annotated[
        str | None,
        typer.Option(help="The path or git URL from which the workflow installs convatlas."),
    ] = None,
) -> None:
    """Write a starter atlas.toml and a GitHub Pages workflow, overwriting nothing."""
    from .starter import write_starter_files

    write_starter_files(directory, install)


def _skip_final_collection() -> None:
    """Skip garbage collection at exit, which saves over a second.

    Also silence stderr, where native extensions would report each frozen object as a leak.
    """
    gc.freeze()
    sys.stderr.flush()
    with Path(os.devnull).open("w") as devnull:
        os.dup2(devnull.fileno(), 2)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names outside its encoding
    gc.set_threshold(200_000)  # a build allocates millions of objects, with few cycles
    atexit.register(_skip_final_collection)
    errors.is_command_line = True
    try:
        # On Windows, Typer would expand a quoted glob into several arguments.
        app(prog_name="convatlas", windows_expand_args=False)
    except GateError as error:
        print(f"Open {error.page}")
        log_message(str(error))
        sys.exit(error.exit_status)
    except AtlasError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(
            f"Error: {error.strerror or error}"
            + (f": '{error.filename}'" if error.filename else "")
        )
    except MemoryError:
        sys.exit("Error: Out of memory.")
    finally:
        errors.is_command_line = False
