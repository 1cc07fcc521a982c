import pytest

from convatlas.errors import AtlasError
from convatlas.inputs.labels.class_lists import read_class_names

NAMES = ["zebra", "crème brûlée", "cat"]
CLASS_FILES = [
    ("txt", "zebra\ncrème brûlée\ncat"),
    ("txt", "\n zebra \n\ncrème\xa0brûlée\t\ncat\n\n"),
    ("txt", "# outputs, in order\nzebra\ncrème brûlée\ncat\n"),
    ("txt", "Class name\nzebra\ncrème brûlée\ncat\n"),
    ("txt", "zebra, crème brûlée, cat\n"),
    ("txt", "0 zebra\n1 crème brûlée\n2 cat\n"),
    ("txt", "2: cat\n0: zebra\n1: crème brûlée\n"),
    ("txt", "1) zebra\n2. crème brûlée\n3 - cat\n"),
    ("txt", "cat 2\ncrème brûlée: 1\nzebra=0\n"),
    ("txt", "['zebra', 'crème brûlée', 'cat']\n"),
    ("txt", "{0: 'zebra',\n 1: 'crème brûlée',\n 2: 'cat'}\n"),
    ("json", '["zebra", "crème brûlée", "cat"]'),
    ("json", '{"cat": 2, "crème brûlée": 1.0, "zebra": 0}'),
    ("json", '{"cat": "2", "crème brûlée": "1", "zebra": "0"}'),
    ("json", '{"id2label": {"2": "cat", "1": "crème brûlée", "0": "zebra"}, "depth": 3}'),
    ("json", '{"labels": ["zebra", "crème brûlée", "cat"]}'),
    ("json", '{"0": ["n1", "zebra"], "1": ["n2", "crème brûlée"], "2": ["n3", "cat"]}'),
    ("json", '[{"id":2,"name":"cat"},{"id":0,"name":"zebra"},{"id":1,"name":"crème brûlée"}]'),
    ("csv", "zebra\ncrème brûlée\ncat\n"),
    ("csv", "zebra;crème brûlée;cat\n"),
    ("csv", "My classes\n\nLabel\nzebra\ncrème brûlée\ncat\n"),
    ("CSV", "sep=;\nClassId;SignName;\n2;cat;\n;;\n0;zebra;\n1;crème brûlée;\nTotal;3;\n"),
    ("csv", '"cat",2.0\n"zebra",0.0\n"crème brûlée",1.0\n'),
    ("csv", ",class_id,name\n0,2,cat\n1,0,zebra\n2,1,crème brûlée\n"),
    ("csv", "name,images\nzebra,120\ncrème brûlée,80\ncat,120\n"),
    ("csv", "Nummer;Tier\n3;cat\n1;zebra\n2;crème brûlée\n"),
    ("tsv", "index\twnid\tlabel\n0\tn1\tzebra\n1\tn2\tcrème brûlée\n2\tn3\tcat\n"),
]


def write_and_read(directory, suffix, text, output_count=3, encoding="utf-8", newline="\n"):
    path = directory / f"classes.{suffix}"
    path.write_text(text, encoding=encoding, newline=newline)
    return read_class_names(path, output_count)


@pytest.mark.parametrize(("suffix", "text"), CLASS_FILES)
def test_parses_every_format_and_encoding(tmp_path, suffix, text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        for newline in ("\n", "\r\n", "\r"):
            assert write_and_read(tmp_path, suffix, text, 3, encoding, newline) == NAMES


@pytest.mark.parametrize("suffix", ["txt", "csv"])
@pytest.mark.parametrize(
    "names",
    [
        ["20 km/h", "30 km/h", "50 km/h"],
        ["1 euro", "2 euro", "3 euro"],
        ["0 degrees", "90 degrees", "180 degrees"],
        ["Class 2", "Class 1", "Class 3"],
        ["0.5", "1.0", "2.25"],
        ["0-9 years", "10-19 years", "20+"],
        ["2", "0", "1"],
        ["#", "@", "&"],
        ["crane", "crane", "猫"],
    ],
)
def test_preserves_names_that_resemble_indices_or_comments(tmp_path, suffix, names):
    assert write_and_read(tmp_path, suffix, "\n".join(names)) == names


def test_parses_keras_class_indices_with_numeric_names(tmp_path):
    assert write_and_read(tmp_path, "json", '{"1": 0, "10": 1, "2": 2}') == ["1", "10", "2"]
    assert write_and_read(tmp_path, "json", '{"0": "2", "1": "0", "2": "1"}') == ["2", "0", "1"]


def test_parses_class_files_of_real_models(shared_data):
    fruit, signs = (
        shared_data / "models" / n for n in ("teachable-machine-fruit", "traffic-signs-h5")
    )
    assert read_class_names(fruit / "labels.txt", 2) == ["strawbarry", "mango"]
    assert read_class_names(signs / "labels.txt", 43)[1] == "Speed limit (30km/h)"


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("txt", "", "is empty"),
        ("txt", "\n\n", "lists 0 classes"),
        ("txt", "# three classes\ncat\ndog", "lists 2 classes"),
        ("txt", "0 cat\n1 dog\n3 owl", "unique, consecutive"),
        ("csv", "Tier\ncat\ndog\nowl", r"4 classes \('Tier' to 'owl'\), but .* class count is 3"),
        ("csv", "id,name\n0,cat\n1,dog\n1,owl", "unique, consecutive"),
        ("csv", "id,name\n0,cat\n1,\n2,owl", "no name for output 1"),
        ("csv", "0,cat,2\n1,dog,0\n2,owl,1", "conflicting index columns"),
        ("xlsx", "PK\3\4\0\0", "Save it as CSV"),
        ("json", '["cat", "dog", "owl",]', "not valid JSON.*line 1"),
        ("json", '{"0": "cat", "1": null, "2": "owl"}', "list of names"),
        ("json", "3", "list of names"),
    ],
)
def test_rejects_invalid_class_files(tmp_path, suffix, text, message):
    with pytest.raises(AtlasError, match=message):
        write_and_read(tmp_path, suffix, text)
