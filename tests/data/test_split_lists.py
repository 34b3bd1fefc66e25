import pytest

from pdfnet_jax import InputError
from pdfnet_jax.data.discovery import find_pairs
from tests.data.helpers import SPLIT_STEMS
from tests.helpers import get_pair_names, write_pairs


def write_text_files(root, texts):
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())


@pytest.mark.parametrize("mask_directory", ["GT", "labels"])
@pytest.mark.parametrize(
    "texts",
    [
        {"train.txt": "0000\n0001\n0002\n", "test.txt": "0003\n0004"},
        {"ORSSD-test.txt": "\ufeff0003.jpg\r\n0004.jpg \r\n\r\n"},
        {"lists/test.txt": "images\\0003.jpg\n./images/0004.JPG\n", "README.txt": "Hello"},
        {"test.lst": "images/0003.jpg GT/0003.png\nimages/0004.jpg\tGT/0004.png"},
    ],
)
def test_text_lists_assign_splits(tmp_path, mask_directory, texts):
    write_text_files(write_pairs(tmp_path, masks=mask_directory, seeds=range(5)), texts)
    assert get_pair_names(find_pairs(tmp_path)) == SPLIT_STEMS


@pytest.mark.parametrize(
    "texts",
    [
        {"test.csv": "0003.jpg,0003.png\n0004.jpg,0004.png"},
        {"test.csv": "\ufeffimage;mask\r\na/0003.jpg;b/0003.png\r\na/0004.jpg;\r\n;\r\n"},
        {"test.csv": ",id\n1,3\n2,4\n"},
        {"test.tsv": "0003\t0.5\n0004\t0.5"},
        {"test.json": '["0003.jpg", "0004.jpg"]'},
        {"splits.json": '{"train": ["0000", "0001", "0002"], "test": ["0003", "0004"]}'},
        {"metadata.csv": "id,split\n0000,train\n0001,train\n0002,train\n0003,test\n0004,test"},
        {"train_test.csv": "0000,train\n0001,train\n0002,train\n0003,test\n0004,test"},
        {"parts.csv": "sep=,\nMy split\nid,use\n0000,train\n1,Train\n2,train\n3,test\n4,test"},
    ],
)
def test_csv_and_json_lists_assign_splits(tmp_path, texts):
    write_text_files(write_pairs(tmp_path, seeds=range(5)), texts)
    assert get_pair_names(find_pairs(tmp_path)) == SPLIT_STEMS


@pytest.mark.parametrize(
    "texts",
    [
        {"ImageSets/Segmentation/test.txt": "0003\n0004", "ImageSets/Main/ship_test.txt": "0000 1"},
        {"test.txt": "0003\n0004", "training_notes.txt": "May", "train_log.csv": "epoch\n1\n2"},
        {"test.txt": "0003\n0004", "training_site.txt": "collected in May", "classes.csv": "0,sea"},
    ],
)
def test_split_lists_exclude_unrelated_text_files(tmp_path, texts):
    write_text_files(write_pairs(tmp_path, seeds=range(5)), texts)
    assert get_pair_names(find_pairs(tmp_path)) == SPLIT_STEMS


def test_training_list_excludes_unlisted_images(tmp_path):
    (write_pairs(tmp_path) / "train.txt").write_text("0001\n0004")
    assert get_pair_names(find_pairs(tmp_path)) == {"train": ["0001", "0004"]}


@pytest.mark.parametrize(
    ("name", "content", "pattern"),
    [
        ("test.txt", b"0099", "'0099'"),
        ("test.txt", "0001".encode("utf-16"), "UTF-8"),
        ("test.txt", b"", "empty"),
        ("test.xlsx", b"0099", "CSV"),
        ("test.json", b"0099", "JSON"),
        ("ORSSD-test.txt", b"0099", "'0099'"),
        ("splits.csv", b"0099", "train, val or test"),
        ("metadata.csv", b"0000,train\n0001,test\n0002,tset", "0002.*'tset'"),
    ],
)
def test_invalid_split_list_raises(tmp_path, name, content, pattern):
    (write_pairs(tmp_path) / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}: .*{pattern}"):
        find_pairs(tmp_path)
