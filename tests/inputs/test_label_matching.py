"""Matching directory, table and array labels to output indices. -1 marks an unscored image."""

import numpy as np
import pytest

from convatlas.errors import AtlasError
from convatlas.inputs.images.arrays import ArrayImages
from convatlas.inputs.images.discovery import find_image_files
from convatlas.inputs.images.files import FileImages
from convatlas.inputs.labels.label_tables import LabelTableSpec
from convatlas.inputs.labels.matching import match_labels
from convatlas.inputs.labels.raw_labels import find_label_table, read_raw_labels

FILES = ["a/001.jpg", "b/café.png", "c.JPG"]
CLASSES = ["zebra", "crème brûlée", "cat"]
TABLES = [
    "image,label\na/001.jpg,cat\nb/café.png,crème brûlée\nc.JPG,zebra",
    "c.jpg, Zebra\n001.jpg, CAT \ncafé.png, crème_brûlée\n",
    "sep=;\nMy labels;\n;\nClass;File name\n2,0;a\\001.jpg\n1,0;b\\café.png\n;\n0,0;.\\c.JPG\n",
    "id\tlabel\n1\t2\ncafé\t1\nc\t0\n",
    "Datei;Tier\nC:\\x\\a\\001.jpg;cat\nC:\\x\\b\\café.png;crème brûlée\nC:\\x\\c.JPG;zebra\n",
    ',path,width,target\n0,"a/001.jpg",9,2.0\n1,"b/café.png",9,1.0\n2,"c.JPG",9,0.0\n',
    "file,class_id,class_name\n001.jpg,3,cat\ncafé.png,2,crème brûlée\nc.JPG,1,zebra\n",
    "file,category,label\n001.jpg,0,2\ncafé.png,1,1\nc.JPG,0,0\nc.JPG,0,0\n",
    "a/001.jpg 2\nb/café.png 1\nc.JPG 0\n",
]


def label_images(images, output_count, classes, table=None, *columns, order=None):
    table = table or find_label_table(images)
    raw = read_raw_labels(images, classes, table and LabelTableSpec(table, *columns))
    return match_labels(
        raw.split_multi_labels(output_count, classes, not classes), output_count, classes, order
    )


@pytest.fixture
def load_table_labels(tmp_path):
    def load_labels(text, files=FILES, classes=CLASSES, *columns, encoding="utf-8", newline="\n"):
        (tmp_path / "t.csv").write_text(text, encoding=encoding, newline=newline)
        images = FileImages(tmp_path / "test", sorted(files), "test")
        return label_images(images, 3, classes, tmp_path / "t.csv", *columns)

    return load_labels


@pytest.mark.parametrize("text", TABLES)
def test_parses_every_table_layout_and_encoding(load_table_labels, text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        for newline in ("\n", "\r\n"):
            labels = load_table_labels(text, encoding=encoding, newline=newline)
            assert (labels.ground_truth.tolist(), labels.notices) == ([2, 1, 0], [])


@pytest.mark.parametrize(
    ("table_name", "file_name"),
    [("café.png", "cafe\u0301.png"), ("a\xa0b.png", "a b.png"), ("a b.png", "a\xa0b.png")],
)
def test_matches_unicode_equivalent_file_names(load_table_labels, table_name, file_name):
    assert load_table_labels(f"{table_name},cat", [file_name]).ground_truth.tolist() == [2]


@pytest.mark.parametrize(
    "text",
    [
        ",file,label\n0,2.jpg,0\n1,1.jpg,1\n2,0.jpg,2",
        ",id,label\n0,2,0\n1,1,1\n2,0,2",
        "id,label\n2.0,0\n1.0,1\n0.0,2",
        "label,Bild\n0,2\n1,1\n2,0",
        ",id_code,label\n0,2,0\n1,1,1\n2,0,2",
        "Unnamed: 0,id_code,label\n0,2,0\n1,1,1\n2,0,2",
        "id,image_id,label\n0,2.jpg,0\n1,1.jpg,1\n2,0.jpg,2",
    ],
)
def test_infers_image_column_for_numeric_file_names(load_table_labels, text):
    assert load_table_labels(text, ["0.jpg", "1.jpg", "2.jpg"]).ground_truth.tolist() == [2, 1, 0]


def test_ambiguous_columns_require_an_explicit_column(load_table_labels):
    files = ["0.jpg", "1.jpg", "2.jpg"]
    text = "id,image_id,label\n0,2,0\n1,1,1\n2,0,2"
    with pytest.raises(AtlasError, match=r"'id', 'image_id'\. Select one with image_column="):
        load_table_labels(text, files)
    for column in ("image_id", "Image ID", "2"):
        assert load_table_labels(text, files, CLASSES, column).ground_truth.tolist() == [2, 1, 0]

    text = "id,category,class\n0,0,2\n1,0,1\n2,1,0"
    with pytest.raises(AtlasError, match=r"'category', 'class'\. Select one with label_column="):
        load_table_labels(text, files)
    assert load_table_labels(text, files, CLASSES, None, "class").ground_truth.tolist() == [2, 1, 0]
    with pytest.raises(AtlasError, match="Did you mean 'class'"):
        load_table_labels(text, files, CLASSES, None, "clas")


@pytest.mark.parametrize("flags", [("0", "1"), ("0.0", "1.0"), ("FALSE", "TRUE"), ("", "1")])
def test_parses_one_hot_columns(load_table_labels, flags):
    text = "image,width,owl,cat,zebra\n001.jpg,9,n,y,n\ncafé.png,8,y,n,n\nc.JPG,9,n,n,y\n"
    text = text.replace(",n", f",{flags[0]}").replace(",y", f",{flags[1]}")
    assert load_table_labels(text, classes=["zebra", "owl", "cat"]).ground_truth.tolist() == [
        2,
        1,
        0,
    ]
    unnamed = load_table_labels(text, classes=None)
    assert (unnamed.names, unnamed.ground_truth.tolist()) == (["owl", "cat", "zebra"], [1, 0, 2])


@pytest.mark.parametrize(
    "cell", ["cat zebra", "cat;zebra", "cat|zebra", "zebra, cat", "['cat', 'zebra']"]
)
@pytest.mark.parametrize("classes", [None, ["cat", "owl", "zebra"]])
def test_splits_multi_label_cells(load_table_labels, cell, classes):
    labels = load_table_labels(
        f'image,tags\n001.jpg,"{cell}"\ncafé.png,owl\nc.JPG,cat\n', FILES, classes
    )
    assert (labels.ground_truth.tolist(), labels.extra_labels) == ([0, 1, 0], {0: [2]})
    assert labels.resolve_ground_truth(np.arange(3), np.array([2, 2, 2])).tolist() == [2, 1, 0]


def test_header_does_not_match_an_image(load_table_labels):
    assert load_table_labels("image,label\nimage.jpg,cat", ["image.jpg"]).ground_truth.tolist() == [
        2
    ]


@pytest.mark.parametrize(
    ("text", "files", "expected"),
    [
        ("train/1.jpg,cat\ntrain/2.jpg,cat\ntest/2.jpg,zebra", ["1.jpg", "2.jpg"], [-1, 0]),
        ("a/1.jpg,cat\nb/2.jpg,zebra", ["a/1.jpg", "a/2.jpg"], [2, -1]),
        ("1.jpg,cat\n2.jpg,zebra", ["a/1.jpg", "a/2.jpg", "b/1.jpg"], [-1, 0, -1]),
        ("1.jpg,cat\nb/2.jpg,zebra", ["1.jpg", "2.jpg"], [2, -1]),
    ],
)
def test_ignores_same_file_name_in_another_directory(load_table_labels, text, files, expected):
    labels = load_table_labels(text, files)
    assert labels.ground_truth.tolist() == expected and "match no image" in labels.notices[-1]


@pytest.mark.parametrize(("header", "line"), [("", 1), ("image,label\n\n", 3), ("Bild,Tier\n", 2)])
def test_reports_unmatched_rows_and_unlabelled_images(load_table_labels, header, line):
    labels = load_table_labels(f"{header}/home/ann/gone.jpg,cat\nc.JPG,cat\ntypo.jpg,cat\n")
    assert labels.notices == [
        "t.csv has no label for 2 of 3 images.",
        f"2 of the rows in t.csv match no image or several; the first is on line {line}.",
    ]


@pytest.mark.parametrize("missing_value", ["", "-1", "NA", "#N/A", "nan"])
def test_missing_value_is_not_a_class(load_table_labels, missing_value):
    labels = load_table_labels(f"001.jpg,{missing_value}\ncafé.png,0\nc.JPG,1", classes=None)
    assert labels.ground_truth.tolist() == [-1, 0, 1]


def test_case_variants_count_as_one_class(load_table_labels):
    labels = load_table_labels("001.jpg,Dog\ncafé.png,dog\nc.JPG,cat", classes=None)
    assert labels.ground_truth.tolist() == [-1, -1, -1] and "classes=" in labels.notices[0]


def test_reports_inferred_label_order(load_table_labels):
    labels = load_table_labels("001.jpg,owl\ncafé.png,dog\nc.JPG,cat", classes=None)
    assert labels.ground_truth.tolist() == [2, 1, 0] and "alphabetical" in labels.notices[0]
    labels = load_table_labels("001.jpg,1\ncafé.png,2\nc.JPG,2", classes=["1", "2", "3"])
    assert labels.ground_truth.tolist() == [0, 1, 1] and "as class names" in labels.notices[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,label\nx.jpg,cat", "No row of t.csv matches an image name"),
        ("\n", "No row"),
        ("image,label\nc.JPG,", "but no labels"),
        ("image,first,second\nc.JPG,2,1", "candidates are 'first', 'second'"),
        ("Title\nimage,cat,zebra\nc.JPG,n/a,1", "Line 3 of t.csv has 'n/a'"),
        ("001.jpg,1\ncafé.png,2\nc.JPG,3", "label_order='from-1'"),
    ],
)
def test_rejects_invalid_tables(load_table_labels, text, message):
    with pytest.raises(AtlasError, match=message):
        load_table_labels(text)


@pytest.mark.parametrize(
    ("directories", "classes", "expected"),
    [
        ("Zebra ant cat", 3, [0, 1, 2]),
        ("ant cat", 3, [-1, -1]),
        ("ant cat dog", 2, [-1, -1, -1]),
        ("cat/a cat/b dog", 2, [0, 0, 1]),
        ("Cat sea-lion", "sea_lion ant cat", [2, 0]),
        ("A a", "a A", [1, 0]),
        ("mango stawberries", "strawbarry mango", [1, -1]),
        ("cat crane", "crane cat crane", [1, -1]),
        ("pets/cat pets/dog", "dog cat", [1, 0]),
        ("test/dog train/cat train/dog", 2, [1, 0, 1]),
        ("test train/cat train/dog", 3, [-1, -1, -1]),
        ("cat/test cat/train dog/test", 2, [0, 0, 1]),
        ("seg_test/seg_test/cat seg_test/seg_test/dog", 2, [0, 1]),
        ("freight_train passenger_train", 2, [0, 1]),
        ("test train", 2, [-1, -1]),
        ("bus car train", 3, [0, 1, 2]),
        ("invalid valid", 2, [0, 1]),
        ("train/bus train/owl train/train", "train bus", [1, -1, 0]),
        ("0 10 2", "a b c d e f g h i j k", [0, 10, 2]),
        ("1 2 3", "a b c", [-1, -1, -1]),
        ("2019 2020", 5, [-1, -1]),
        ("01 02", "1 2 3", [0, 1]),
        ("0 1", "3 5 8", [-1, -1]),
    ],
)
def test_matches_directory_names_to_outputs(tmp_path, directories, classes, expected):
    images = FileImages(
        tmp_path, [f"{directory}/1.jpg" for directory in directories.split()], "set"
    )
    names = classes.split() if isinstance(classes, str) else None
    labels = label_images(images, len(names) if names else classes, names, None)
    assert labels.ground_truth.tolist() == expected
    assert bool(labels.notices) == (-1 in expected and directories != "test train")


def test_numeric_directories_use_keras_order_with_notice(tmp_path):
    images = FileImages(tmp_path, [f"{n}/1.jpg" for n in range(11)], "set")
    labels = label_images(images, 11, None, None)
    assert labels.names[:4] == ["0", "1", "10", "2"] and "Keras' order" in labels.notices[0]


@pytest.mark.parametrize(
    ("order", "expected"),
    [("keras", [0, 1, 2]), ("from-1", [0, 1, 2]), ("10,,1", [2, 0, -1])],
)
def test_applies_explicit_label_order(tmp_path, order, expected):
    directories = ["1", "2", "3"] if order == "from-1" else ["1", "10", "2"]
    images = FileImages(tmp_path, [f"{directory}/1.jpg" for directory in directories], "set")
    labels = label_images(images, 3, CLASSES, order=order.split(","))
    assert (labels.ground_truth.tolist(), labels.names[:3], labels.candidate_orders) == (
        expected,
        CLASSES,
        None,
    )


def test_misspelt_directory_keeps_its_group_and_gets_a_suggestion(shared_data):
    images = find_image_files(shared_data / "models/teachable-machine-fruit/samples")
    labels = label_images(images, 2, ["strawbarry", "mango"], None)
    assert [labels.names[group] for group in labels.group_indices] == ["mango"] * 9 + [
        "stawberries"
    ] * 9
    assert "9 images" in labels.notices[0] and "Did you mean 'strawbarry'" in labels.notices[0]


def test_finds_label_table_in_image_directory(shared_data):
    labels = label_images(find_image_files(shared_data / "imagenet-sample"), 1000, None, None)
    assert (labels.ground_truth.tolist(), labels.notices) == (list(range(0, 1000, 2)), [])


def test_falls_back_to_directories_if_labels_csv_is_a_class_list(tmp_path):
    (tmp_path / "Labels.csv").write_text("ClassId,Name\n0,stop\n1,yield\n")
    images = FileImages(tmp_path, ["0/1.png", "1/0.png"], "signs")
    assert read_raw_labels(images).by_image == [("0",), ("1",)]
    assert "not used" in label_images(images, 2, None, None).notices[0]


def test_matches_array_labels():
    def match_array(labels, output_count, classes=None, names=None):
        images = ArrayImages(np.zeros((len(labels), 8, 8), np.uint8), labels, "a.npz")
        images.classes = names or images.classes
        return label_images(images, output_count, classes, None).ground_truth.tolist()

    assert match_array([2, -1, 0], 3, CLASSES) == [2, -1, 0]
    assert match_array(["cat", "owl", "zebra"], 3, CLASSES) == [2, -1, 0]
    assert match_array(np.arange(11).astype(object), 11) == list(range(11))
    assert match_array([1, 2], 2, names=["ant", "cat", "dog"]) == [-1, -1]
    with pytest.raises(AtlasError, match="has the label 3"):
        match_array([1, 3], 3)


def test_nfc_and_nfd_labels_are_one_class(load_table_labels):
    labels = load_table_labels("001.jpg,th\u00e9\ncafé.png,the\u0301\nc.JPG,cat")
    assert labels.group_indices.tolist() == [3, 3, 2]


def test_notice_lists_non_integer_label_first(load_table_labels):
    labels = load_table_labels("001.jpg,0\ncafé.png,1\nc.JPG,unsure")
    assert labels.ground_truth.tolist() == [-1, -1, -1] and "matches 'unsure'" in labels.notices[0]
