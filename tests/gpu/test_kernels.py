"""Arithmetic that takes another path on a GPU, against the CPU's."""

import pytest
import torch

from draftmill.drafters.block.attention import attention_of
from draftmill.drafters.block.batch import Blocks
from draftmill.integrity.meaning import _logits
from draftmill.store.states.codecs import dequantized, encode
from draftmill.training.muon import Muon, by_eigenvalues, orthogonalized

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("shape", [(2048, 2048), (2560, 7168), (7168, 2560)])
@pytest.mark.parametrize("decay", [0, 0.5, 1, 3])
def test_muon_in_fp16_follows_the_exact_iteration(shape, decay):
    """A real gradient has a few large singular values, and the more so the larger `decay` is."""
    torch.manual_seed(0)
    rank = min(shape)
    left, right = (torch.linalg.qr(torch.randn(size, rank, device="cuda"))[0] for size in shape)
    matrix = left * torch.arange(1.0, rank + 1, device="cuda") ** -decay @ right.T
    wide = (matrix.T if shape[0] > shape[1] else matrix).double()
    exact = by_eigenvalues(wide / wide.norm())
    found = orthogonalized(matrix).double()
    found = found.T if shape[0] > shape[1] else found
    assert torch.linalg.matrix_norm(found.float(), 2) < 1.3
    assert (found * wide).sum().item() == pytest.approx((exact * wide).sum().item(), rel=0.05)
    assert (found - exact).norm() < (0.05 if decay <= 1 else 0.5) * exact.norm()


@pytest.mark.parametrize("codec", ["int8", "int4"])
def test_the_device_decodes_what_the_cpu_decodes(codec):
    torch.manual_seed(0)
    stored = encode(torch.randn(300, 3 * 7168), codec, 7168)
    torch.testing.assert_close(dequantized(stored.cuda()).cpu(), dequantized(stored), atol=1e-4, rtol=2**-7)


def test_the_meaning_check_gets_fp32_logits_from_a_bf16_head():
    torch.manual_seed(0)
    rows, head = torch.randn(16, 7168).bfloat16(), torch.randn(4096, 7168).bfloat16()
    torch.testing.assert_close(_logits(rows, head.cuda()).cpu(), _logits(rows, head.float()), atol=5e-3, rtol=1e-4)


@pytest.mark.parametrize(("window", "causal"), [(None, False), (100, True)])
@pytest.mark.parametrize("flex_context", [0, 10_000])
def test_flex_attention_and_tiles_give_the_cpus_outputs_and_gradients(window, causal, flex_context, monkeypatch):
    monkeypatch.setattr("draftmill.drafters.block.attention._FLEX_CONTEXT", flex_context)
    torch.manual_seed(0)
    for count in (41, 150):
        ends = (1 + torch.randperm(700)[:count]).sort().values
        starts, results = torch.where(ends > 300, 300, 0), []
        sizes = [(7 * count, 9), *[(700, 3)] * 2, *[(7 * count, 3)] * 2]
        values, d_out = [torch.randn(*size, 64).bfloat16() for size in sizes], torch.randn(7 * count, 9 * 64)
        for device, dtype in (("cpu", torch.float32), ("cuda", torch.bfloat16)):
            inputs = [each.to(device, dtype).requires_grad_() for each in values]
            blocks = Blocks(torch.zeros(count, 1, device=device, dtype=dtype), starts, ends, ends - starts, 7)
            attended = attention_of(blocks, 7, 64, window, causal)(inputs[0], inputs[1:3], inputs[3:])
            results.append([attended, *torch.autograd.grad(attended, inputs, d_out.to(attended))])
        for exact, found in zip(*results, strict=True):
            assert (found.cpu() - exact).norm() < 0.02 * exact.norm()


def test_muon_replayed_as_a_graph_takes_the_same_steps(monkeypatch):
    def after_steps():
        torch.manual_seed(0)
        matrices = [torch.zeros(shape, device="cuda") for shape in [(2048, 4096), (2048, 4096), (4096, 2048), (96, 64)]]
        muon = Muon(matrices)
        muon.param_groups[0]["lr"] = 0.1
        for _ in range(3):
            for matrix in matrices:
                matrix.grad = torch.randn_like(matrix)
            muon.step()
        return torch.cat([matrix.flatten() for matrix in matrices])

    replayed = after_steps()
    monkeypatch.setattr("draftmill.training.muon._MOST_REPLAYED_VALUES", 0)
    assert (after_steps() - replayed).norm() < 1e-3 * replayed.norm()
