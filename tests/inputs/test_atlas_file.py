import pytest

from convatlas.errors import AtlasError
from convatlas.settings import read_atlas_settings

STUDY = '[[study]]\nmodel = "m.keras"\n'


def write_and_read(directory, text, encoding="utf-8", newline="\n"):
    (directory / "atlas.toml").write_text(text, encoding=encoding, newline=newline)
    return read_atlas_settings(directory / "atlas.toml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_reads_any_encoding_and_newline(tmp_path, encoding, newline):
    atlas = write_and_read(
        tmp_path, f'title = "Café €"\n\n{STUDY}top = 9 # a note', encoding, newline
    )
    assert (atlas.title, atlas.study[0].model, atlas.study[0].top) == ("Café €", "m.keras", 9)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("size = 64", (64, 64)),
        ('size = "48 X 64"', (48, 64)),
        ("size = [48, 64]", (48, 64)),
        ('layers = "conv1, conv2,"', ["conv1", "conv2"]),
        ('top = "9"', 9),
        ("name = 2024", "2024"),
        ("classes = [0, 1]", ["0", "1"]),
        ('extras = "yes"', True),
        ('name\xa0=\xa0"a\xa0b"\xa0', "a\xa0b"),
        (r"images = 'data\new'", r"data\new"),
    ],
)
def test_coerces_values(tmp_path, line, expected):
    assert getattr(write_and_read(tmp_path, STUDY + line).study[0], line.split()[0]) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ('[study]\nmodel = "m.keras"', "double brackets"),
        ("[[study]]\ntop = 3", "'model' is missing"),
        ('[[study]]\nmodle = "m.keras"', "Did you mean 'model'"),
        (STUDY + "heatmap-layer = 'a'", "Did you mean 'heatmap_layer'"),
        (STUDY + "title = 'a'", "another TOML table"),
        (STUDY + r'images = "data\new"', "write paths with /"),
        (STUDY + "heatmap_layer = true", "Expected text, not a boolean"),
        (STUDY + "top = true", "Expected an integer, not a boolean"),
        (STUDY + "images = ''", "non-empty string"),
        (STUDY + "layers = []", "at least one layer"),
        (STUDY + "top = 0", "'top' cannot be 0"),
        (STUDY + "preprocess = '255'", "'0-1'"),
        (STUDY + "images = “photos”", "line 3.*straight quotes"),
        (STUDY + r'images = "C:\Users\ann"', "line 3.*forward slashes"),
    ],
)
def test_rejects_invalid_settings(tmp_path, text, message):
    with pytest.raises(AtlasError, match=message):
        write_and_read(tmp_path, text)
