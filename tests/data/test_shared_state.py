"""SharedState by itself, and the kinds of part that it takes."""

import asyncio
import itertools

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from helpers import Boom, notes, python, turns
from hypothesis import given
from hypothesis import strategies as st

from asynctrain import Partitions, SharedState, StateError

MEMBERS = ["main_worker", "validation_worker", "is_sparse"]
MEMBERS += ["sizes_known", "helper_start", "data_prepared"]
X = np.array([[0, 1.5, 0], [0, 0, 0], [-2, 0, 3]], dtype="float32")
Y = np.arange(3)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])


async def meet(parts, order=None, validation_parts=0):
    shared = SharedState(len(parts) - validation_parts, validation_parts)
    for index in order or range(len(parts)):
        shared.add(index, parts[index])
    await asyncio.gather(*map(shared.build, range(len(parts))))
    return shared


def batches(*parts, **options):
    return list(Partitions(parts, load=lambda part: part, **{"batch_size": 99} | options))


async def test_the_first_worker_that_has_rows_is_elected_and_the_rows_keep_their_order():
    parts = [(X[:0], Y[:0]), (X, Y), (X, Y + 3), (X[:0], Y[:0]), (X, Y + 6), (X, Y + 9)]
    shared = await meet(parts, [0, 3, 2, 5, 1, 4], validation_parts=3)
    assert (shared.main_worker.winner, shared.validation_worker.winner) == (2, 5)
    assert shared.is_sparse.winner is False and len(shared.dataset) == 6
    assert shared.dataset[:][1].tolist() == [0, 1, 2, 3, 4, 5]
    assert shared.validation_dataset[[5, 0]][1].tolist() == [11, 6]


async def test_the_latches_open_in_turn():
    shared = SharedState(2)
    latches = shared.sizes_known, shared.helper_start, shared.data_prepared
    shared.add(1, (X, Y))
    assert [latch.is_open for latch in latches] == [False, False, False]
    shared.add(0, (X, Y))
    helper = asyncio.create_task(shared.build(0))
    await turns()
    assert [latch.is_open for latch in latches] == [True, False, False] and shared.dataset is None
    await asyncio.gather(helper, shared.build(1))
    assert all(latch.is_open for latch in latches) and shared.validation_worker.winner is None


async def test_where_no_part_has_rows_nobody_is_left_waiting():
    shared = await meet([([], []), (pd.DataFrame({"a": []}, dtype=object), pd.Series([]), [])])
    assert [await getattr(shared, name).wait(0) for name in MEMBERS[:3]] == [None, None, False]
    assert shared.dataset is None and shared.data_prepared.is_open


@pytest.mark.parametrize("how", ["fail", "a bad part", "a cancelled worker"])
async def test_a_failure_wakes_every_waiter(how):
    shared = SharedState(2)
    waiters = [asyncio.create_task(getattr(shared, name).wait()) for name in MEMBERS]
    worker = asyncio.create_task(shared.build())
    await turns()
    if how == "fail":
        await asyncio.to_thread(shared.fail, Boom())
    elif how == "a bad part":
        with pytest.raises(TypeError) as caught:
            shared.add(0, None, name="march.csv")
        assert "march.csv" in notes(caught)
    else:
        worker.cancel()
    *errors, _ = await asyncio.gather(*waiters, worker, return_exceptions=True)
    assert len(set(errors)) == 1
    assert type(errors[0]) is {"fail": Boom, "a bad part": TypeError}.get(how, StateError)


@pytest.mark.parametrize("index", [0, 2, -1])
def test_a_part_is_added_once(index):
    shared = SharedState(2)
    shared.add(0, (X, Y))
    with pytest.raises(ValueError, match="parts 0 to 1 once"):
        shared.add(index, (X, Y))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
async def test_string_query_ids_are_numbered_in_the_order_of_the_parts(order):
    shared = await meet([(X[:1], Y[:1], [key]) for key in "aba"], order)
    assert shared.dataset[:][2].tolist() == [0, 1, 0] and shared.group_ids == {"a": 0, "b": 1}


@pytest.mark.parametrize(
    "keys",
    [
        np.array(["q", "p", "q"]),
        torch.tensor([9, 4, 9]),
        pd.Series(["q", "p", "q"], dtype="category"),
        pd.Series(pd.to_datetime(["2020-02-02", "2020-01-01", "2020-02-02"])),
        [("q", 1), None, ("q", 1)],
    ],
)
def test_any_hashable_key_names_a_group(keys):
    ((_, labels, groups),) = batches((X, Y, keys))
    assert (labels.tolist(), groups.tolist()) == ([0, 2, 1], [0, 0, 1])


@given(st.lists(st.lists(st.integers(0, 7)), max_size=4), st.integers(1, 8), st.booleans())
def test_a_group_stays_whole_in_one_batch(keys, batch_size, shuffle):
    flat = [key for part in keys for key in part]
    rows = torch.arange(len(flat)).split(list(map(len, keys))) if keys else []
    cut = batches(*zip(rows, rows, keys, strict=True), batch_size=batch_size, shuffle=shuffle)
    ids = list(dict.fromkeys(flat))
    assert sorted(row for batch in cut for row in batch[0].tolist()) == list(range(len(flat)))
    assert sum(len(groups.unique_consecutive()) for *_, groups in cut) == len(ids)
    for features, _, groups in cut:
        assert groups.tolist() == [ids.index(flat[row]) for row in features]
        assert 0 < len(groups) <= batch_size or len(groups.unique()) == 1
    for (*_, groups), (*_, following) in itertools.pairwise(cut):
        assert len(groups) + (following == following[0]).sum() > batch_size


def doubled_entries(x):
    csr = scipy.sparse.csr_matrix(x)
    return scipy.sparse.csr_matrix((csr.data.repeat(2) / 2, csr.indices.repeat(2), csr.indptr * 2))


LAYOUTS = {
    "tensor": lambda x: torch.tensor(x, requires_grad=True),
    "array": np.asfortranarray,
    "torch coo": lambda x: torch.tensor(x).to_sparse(),
    "torch csr": lambda x: torch.tensor(x).to_sparse_csr(),
    "scipy csr": scipy.sparse.csr_matrix,
    "scipy csc": scipy.sparse.csc_array,
    "scipy coo": scipy.sparse.coo_array,
    "scipy with duplicates": doubled_entries,
}


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("first", [0, 1, 2])
@pytest.mark.parametrize("layout", LAYOUTS)
async def test_the_elected_layout_never_shows_in_a_batch(layout, first):
    odd = np.array([[-0.0, np.nan, 0]], dtype="float32")
    parts = [(LAYOUTS[layout](X), Y), (odd, Y[:1]), (scipy.sparse.csr_array(X), Y)]
    shared = await meet(parts, [first, *{0, 1, 2} - {first}])
    assert shared.is_sparse.winner == [layout not in ("tensor", "array"), False, True][first]
    features, _ = shared.dataset[[6, 3, 0, 1, 2, 2]]
    assert features.numpy().tobytes() == np.concatenate([X, odd, X])[[6, 3, 0, 1, 2, 2]].tobytes()


def test_sparse_rows_stay_sparse_until_a_batch_is_cut():
    # Dense, these would take 800 GB.
    part = scipy.sparse.eye_array(100_000, 1_000_000, dtype="float32"), torch.arange(100_000)
    source = Partitions([part, part], load=tuple, batch_size=2, shuffle=True)
    features, labels = next(iter(source))
    assert features.argmax(1).tolist() == labels.tolist() and features.sum() == 2


def test_nests_may_mix_layouts_and_ranks():
    cube = torch.arange(12.0).view(3, 2, 2) % 3
    part = {"words": cube.to_sparse(), "rows": cube.to_sparse(1), "age": FRAME["a"]}, (Y, None)
    ((features, labels),) = batches(part, part)
    assert torch.equal(features["words"], torch.cat([cube, cube]))
    assert torch.equal(features["rows"], features["words"])
    assert features["age"].tolist() == [0, 0, -2] * 2 and labels[1] is None


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
def test_a_frames_columns_get_their_common_dtype(backend):
    frame = pd.DataFrame({"n": [1, 2], "flag": [True, False], "x": [0.5, None]})
    for table in (frame, frame.convert_dtypes(dtype_backend=backend)):
        ((features, labels),) = batches((table, table["n"]))
        expected = torch.tensor([[1, 1, 0.5], [2, 0, torch.nan]], dtype=torch.float64)
        torch.testing.assert_close(features, expected, equal_nan=True)
        assert (labels.dtype, labels.tolist()) == (torch.int64, [1, 2])


def test_a_batch_is_a_copy_even_of_a_single_part():
    x = torch.ones(2, 2)
    batches((x, None))[0][0].zero_()
    assert x.all()


@pytest.mark.parametrize("window", [None, 1])
@pytest.mark.parametrize(
    ("good", "bad", "text"),
    [
        (
            (X, Y),
            (X[:, :2], Y),
            r"has \(float32\[rows, 2\], int64\[rows\]\), not \(float32\[rows, 3",
        ),
        ((X, Y), (X, Y / 2), r"float64\[rows\]\), not"),
        ((X, Y), (X, Y, Y), "with groups, not"),
        (({"a": X, "b": X}, Y), ({"b": X, "a": X}, Y), r"has \({b: "),
        ((FRAME, Y), (FRAME.rename(columns={"b": "B"}), Y), r"columns \['b'\], .* \['B'\]"),
        ((FRAME, Y), (FRAME[["b", "a", "c"]], Y), "in another order"),
        ((X, Y), (X, Y[:2]), r"same number of rows; got \[3, 2\]"),
        ((X, Y), (X[:0], Y), r"got \[0, 3\]"),
        ((X, Y, Y), (X, Y, ["a"]), r"got \[3, 3, 1\]"),
        ((X, Y), X, r"must return \(features, labels\)"),
        ((X, Y), (X, [1, 2, 3]), r"torch.tensor\(...\)"),
        ((X, Y), (X, Y.astype(str)), "numeric NumPy arrays"),
        ((X, Y), (FRAME.assign(city="Oslo"), Y), "column 'city' holds"),
        ((X, Y), (X, pd.Series([1, None, 2], dtype="Int64", name="y")), "'y' has missing values"),
        ((X, Y, Y), (X, Y, [1, np.nan, 2]), "missing group key"),
        ((X, Y, Y), (X, Y, pd.Series([1, None, 2], dtype="Int64")), "missing group key"),
        ((X, Y, Y), (X, Y, X), "one hashable key for each row"),
        ((X, Y, Y), (X, Y, list(torch.arange(3))), "one hashable key for each row"),
    ],
)
def test_a_part_that_does_not_fit_is_named_with_its_mismatch(good, bad, text, window):
    load = {"good": good, "bad": bad}.get
    with pytest.raises((TypeError, ValueError), match=text) as caught:
        list(Partitions(["good", "bad"], load=load, batch_size=1, workers=1, window=window))
    assert "part 1 (bad) of the training source" in notes(caught)


def test_in_a_window_a_group_must_lie_within_one_part():
    with pytest.raises(
        ValueError, match=r"(?s)group 'b' is in part .* and part .* within one part"
    ):
        batches((X, Y, list("aab")), (X, Y, list("bcc")), window=2)


def test_neither_pandas_nor_scipy_is_imported_and_an_unfinished_pass_holds_nothing_up():
    done = python(
        source="""
        import sys, threading, numpy, asynctrain

        part = numpy.ones((2, 2)), numpy.ones(2), ["a", "b"]
        batches = iter(asynctrain.Partitions([part] * 3, load=tuple, batch_size=1, window=1))
        print(len(next(batches)), threading.active_count(), {"pandas", "scipy"} & set(sys.modules))
        """
    )
    assert done.stdout == "3 1 set()\n", done.stderr
