import runpy

import pytest
from children import forked_script
from helpers import ROOT

EXAMPLE = ROOT / "examples/tables.py"


@pytest.fixture(scope="module")
def read():
    return runpy.run_path(str(EXAMPLE))["read"]


def test_it_learns_from_csv_and_parquet_files():
    done = forked_script(EXAMPLE, strict=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split()[-1]) >= 0.95 and "parts 6  rows 427" in done.stderr


@pytest.mark.parametrize(
    "text",
    [
        "a,b,target\n1.5,2,1\n",
        "\ufeffB, Target ,A\r\n2,1,1.5\r\n,,\r\n",
        "a,b,target,\n1.5,2,1,\n",
        "a;b;target\n1.5;2;1\n",
        "a\tb\ttarget\n1.5\t2\t1\n",
    ],
)
def test_its_reader_takes_a_table_however_it_was_saved(text, read, tmp_path):
    (path := tmp_path / "part.csv").write_bytes(text.encode())
    features, labels = read(path, "target")
    assert (features.to_numpy().tolist(), labels.tolist()) == ([[1.5, 2]], [1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,y\n1,0\n", "no column 'target'.*--label"),
        ("", "part.csv cannot be read"),
        ("a,target\n,\n,1\n", "no value in the column 'a' of row 2"),
        ("note,target\nfine,1\n", "'fine' in the column 'note'.*--drop"),
        ('a,target\n1,0\n"1,5",1\n', "'1,5' in the column 'a' of row 2"),
        ("a,target\n1,2\n", "labels as 0 or 1"),
    ],
)
def test_its_reader_says_what_is_wrong(text, message, read, tmp_path):
    (path := tmp_path / "part.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read(path, "target")


def test_its_reader_takes_decimal_commas_and_drops_columns_when_told_to(read, tmp_path):
    (path := tmp_path / "part.csv").write_text("a;note;target\n1,5;très bien;0\n", "cp1252")
    features, _ = read(path, "target", drop=["note"], decimal=",", encoding="cp1252")
    assert features.to_dict("list") == {"a": [1.5]}
