import torch

from quantship.model.hardware import fast_float32_products


def test_fast_products_are_not_rounded_on_any_cpu():
    left, right = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0))
    exact = left.double() @ right.double()
    with fast_float32_products():
        product = left @ right
    assert (product - exact).norm() / exact.norm() < 1e-5  # bfloat16 inputs would give 2e-3


def test_fast_products_leave_the_settings_as_they_were():
    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
    before = [backend.fp32_precision for backend in backends]
    with fast_float32_products():
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert [backend.fp32_precision for backend in backends] == before
