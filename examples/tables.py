"""Train on a folder of CSV or Parquet files, and validate on the last quarter of them.

Each file has a column of 0 and 1 to predict, and otherwise columns of numbers. Given no folder,
this first writes out scikit-learn's copy of the Breast Cancer Wisconsin (Diagnostic) data set, by
William Wolberg, Nick Street and Olvi Mangasarian.
"""

import argparse
import asyncio
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from asynctrain import Orchestrator, Partitions, Recipe, accuracy, supervised
from asynctrain_plugins import Progress

try:
    import pandas as pd
    from sklearn.datasets import load_breast_cancer
except ImportError as error:
    raise SystemExit(f'{error}. In the clone, run: pip install ".[examples]"') from None


def write_sample(folder: Path) -> None:
    table = load_breast_cancer(as_frame=True).frame
    for number in range(0, 8, 2):
        table[number::8].to_csv(folder / f"part-{number}.csv", index=False)
        table[number + 1 :: 8].to_parquet(folder / f"part-{number + 1}.parquet", index=False)


def read_csv(path: Path, encoding: str = "utf-8", decimal: str = ".") -> pd.DataFrame:
    try:
        with path.open(encoding=encoding) as file:
            sep = max(",;\t", key=file.readline().count)
        return pd.read_csv(
            path, sep=sep, encoding=encoding, decimal=decimal, index_col=False, low_memory=False
        )
    except ValueError as error:
        raise ValueError(
            f"{path} cannot be read: {str(error).strip()}. Its first line must name the columns; "
            "see also --encoding"
        ) from error


def read(
    path: Path, label: str, drop: Sequence[str] = (), **csv: str
) -> tuple[pd.DataFrame, pd.Series]:
    table = read_csv(path, **csv) if path.suffix.lower() == ".csv" else pd.read_parquet(path)
    table = table.reset_index(drop=True).dropna(how="all")
    table = table.rename(columns=lambda name: str(name).strip().lower())
    padding = table.columns.str.startswith("unnamed: ") & table.isna().all()
    table = table.loc[:, ~padding & ~table.columns.isin(drop)].sort_index(axis="columns")
    if label not in table:
        raise ValueError(
            f"{path} has no column {label!r}, only {list(table)[:5]}. Its first line must name "
            "the columns; see also --label"
        )
    numbers = table.apply(pd.to_numeric, errors="coerce").astype("float32")
    bad = ~np.isfinite(numbers)
    bad[label] = ~numbers[label].isin([0, 1])
    for row, column in np.argwhere(bad.to_numpy())[:1]:
        cell = table.iat[row, column]
        raise ValueError(
            f"{path} has {'no value' if pd.isna(cell) else repr(str(cell))} in the column "
            f"{table.columns[column]!r} of row {table.index[row] + 1}. Write numbers as 1234.5 and "
            "labels as 0 or 1, or see --drop and --decimal"
        )
    return numbers.drop(columns=label), numbers[label].astype("int64")


class Classifier(nn.Module):
    def __init__(self, sample: pd.DataFrame) -> None:
        super().__init__()
        x = torch.tensor(sample.to_numpy())
        self.register_buffer("mean", x.mean(0))
        spread = x.std(0, correction=0)
        self.register_buffer("scale", spread.where(spread > 0, 1))
        self.layers = nn.Sequential(nn.Linear(x.shape[1], 16), nn.ReLU(), nn.Linear(16, 2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers((x - self.mean) / self.scale)


def train(folder: Path, options: argparse.Namespace) -> None:
    files = sorted(path for path in folder.glob("*") if path.suffix.lower() in (".csv", ".parquet"))
    if len(files) < 2:
        raise ValueError(f"{folder} must hold at least two .csv or .parquet files")
    csv = {"encoding": options.encoding, "decimal": options.decimal}
    load = partial(read, label=options.label, drop=options.drop, **csv)
    sample = next((x for x, _ in map(load, files) if len(x)), None)
    if sample is None:
        raise ValueError(f"the files in {folder} have no rows")
    recipe = Recipe(
        model=lambda: Classifier(sample),
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=3e-3),
        loss=supervised(F.cross_entropy, metrics={"accuracy": accuracy}),
    )
    split = len(files) * 3 // 4
    fit = Orchestrator(recipe, seed=0, plugins=[Progress()]).fit(
        Partitions(files[:split], load=load, batch_size=32, shuffle=True, window=options.window),
        validation=Partitions(files[split:], load=load, batch_size=256),
        epochs=10,
    )
    print(f"held-out accuracy: {asyncio.run(fit).metrics['accuracy']:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--label", type=str.lower, default="target", help="the column to predict")
    parser.add_argument("--drop", type=str.lower, action="append", default=[], help="skip a column")
    parser.add_argument("--decimal", default=".", help="the decimal mark in the CSV files")
    parser.add_argument("--encoding", default="utf-8", help="of the CSV files")
    parser.add_argument("--window", type=int, help="train on this many files at a time")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.folder is None:
            write_sample(Path(scratch))
        try:
            train(options.folder or Path(scratch), options)
        except (OSError, ValueError) as error:
            raise SystemExit("\n".join([str(error), *getattr(error, "__notes__", [])])) from None


if __name__ == "__main__":
    main()
