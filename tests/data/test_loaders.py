import pytest
import torch
from torch.utils import data

from asynctrain.data.loaders import in_bulk

TENSORS = data.TensorDataset(torch.arange(42.0).view(7, 2, 3), torch.arange(7), torch.ones(7) > 0)
PLAIN = {
    "in order": dict,
    "shuffled": lambda: {"shuffle": True, "drop_last": True},
    "own generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(3)},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler(range(7), 10)},
    "distributed": lambda: {"sampler": data.DistributedSampler(TENSORS, 2, 1)},
}


@pytest.mark.parametrize("name", PLAIN)
def test_reading_in_bulk_gives_the_same_batches_and_draws(name):
    def two_epochs(read):
        torch.manual_seed(0)
        loader = data.DataLoader(TENSORS, 3, **PLAIN[name]())
        assert in_bulk(loader) is not loader
        return [batch for _ in range(2) for batch in read(loader)], torch.get_rng_state()

    ours, theirs = two_epochs(in_bulk), two_epochs(iter)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_stride=True)
    assert type(ours[0][0]) is type(theirs[0][0])


class Augmenting(data.TensorDataset):
    pass


@pytest.mark.parametrize(
    "loader",
    [
        data.DataLoader(Augmenting(torch.ones(4)), 2),
        data.DataLoader(TENSORS, 2, collate_fn=list),
        data.DataLoader(TENSORS, 2, sampler=[-1, 0]),
        data.DataLoader(TENSORS, None),
        data.DataLoader(TENSORS, 2, num_workers=1),
        data.DataLoader(data.TensorDataset(torch.ones(4, 3).T), 2),
        data.DataLoader(data.TensorDataset(torch.eye(4).to_sparse()), 2),
    ],
)
def test_any_other_loader_is_read_as_it_is(loader):
    assert in_bulk(loader) is loader
