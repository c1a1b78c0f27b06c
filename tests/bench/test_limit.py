import torch
from torch import nn

from monai_trt.bench.limit import Counting, Limit, Product, limit_of
from monai_trt.bench.workloads import Workload


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.convolution = nn.Conv2d(1, 2, 1), nn.Conv2d(2, 4, 3, padding=1, bias=False)
        self.linear = nn.Linear(4, 3, bias=False)

    def forward(self, x, mask):
        return self.linear(self.convolution(self.embedding(mask).add_(x)).mean((2, 3)))


@torch.no_grad()
def test_products_are_counted_unless_they_are_hoisted():
    work = Workload(Conditioned(), {"x": torch.rand(1, 2, 5, 5), "mask": torch.rand(1, 1, 5, 5)}, {"hoist": ["mask"]})
    with Counting(work) as counting:
        work.network(**work.inputs)
    assert counting.products == [Product(2 * 100 * 18, 50 + 72 + 100), Product(2 * 12, 4 + 12 + 3)]


def test_each_product_takes_the_longer_of_its_times():
    products = [Product(100, 1), Product(10, 4)]
    assert limit_of(products, 1, 10) == Limit(140, "arithmetic") and limit_of(products, 1, 50) == Limit(300, "memory")
