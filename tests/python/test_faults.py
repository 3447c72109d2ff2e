import pytest
import torch
import torch.distributed as dist
from loops import start

import sdcwatch
from sdcwatch import faults


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=str
)
def test_each_effect_does_what_its_name_says(dtype):
    def struck(effect):
        faults.corrupt(value := torch.tensor([3.0], dtype=dtype), effect=effect)
        return value.item()

    assert struck("low_mantissa_bit") == struck("stuck_bit") == 3 + 2 * torch.finfo(dtype).eps
    assert [struck(e) for e in ("zero", "high_mantissa_bit", "low_exponent_bit")] == [0, 2, 6]
    assert [struck(e) for e in ("sign_bit", "scale", "inf")] == [-3, 12, float("inf")]
    assert struck("high_exponent_bit") == torch.finfo(dtype).tiny / 2
    assert struck("nan") != struck("nan") and 2 <= struck("several_bits") < 4


def test_a_tensor_at_rest_takes_no_rate():
    with pytest.raises(sdcwatch.ConfigError, match="takes no rate"):
        faults.corrupt(torch.ones(1), rate=0.0)


def test_a_defect_strikes_its_site_and_shape_alone_until_it_is_removed():
    weight = torch.ones(3, 4, requires_grad=True)

    def run():
        result = torch.ones(2, 3) @ weight
        return result.sum().item(), torch.autograd.grad(result.sum(), weight)[0].sum().item()

    with faults.inject("forward_gemm", effect="zero") as defect:
        assert run() == (21, 24) and defect.strikes == 1
    with faults.inject("backward_gemm", effect="zero"):
        assert run() == (24, 22)
    with faults.inject("gemm", effect="zero", shape=(3, 4), spread="periodic", period=2):
        assert run() == (24, 12)
    first, second = faults.inject(effect="nan"), faults.inject("forward_gemm", effect="zero")
    first.remove()
    assert run() == (21, 24)
    second.remove()
    assert run() == (24, 24)


def damaged_sum():
    start()
    if dist.get_rank() == 1:
        faults.inject("collective", effect="zero")
    dist.all_reduce(values := torch.ones(8))
    return values.sum().item()


def test_a_collective_delivers_a_wrong_payload_to_one_rank(launch):
    assert launch(2, damaged_sum) == [16, 14]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"site": "gem"}, "unknown site 'gem'; there are gemm, "),
        ({"effect": "flip"}, "unknown effect 'flip'"),
        ({"rat": 1}, "unknown argument 'rat'"),
        ({"rate": 2}, "rate must be from 0 to 1, but is 2"),
        ({"rate": "1"}, "rate must be a number"),
        ({"seed": -1}, "seed must be a whole number"),
    ],
)
def test_a_bad_argument_is_an_error_that_names_it(arguments, message):
    with pytest.raises(sdcwatch.ConfigError, match=message):
        faults.inject(**arguments)
