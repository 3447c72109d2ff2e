import math
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import sdcwatch

FLOATS = [
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float64,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
]
INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FIELDS = ("count", "digest", "nan_count", "inf_count", "zero_count", "histogram", "abs_max")


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(7)).to(dtype)


def assert_same(found, expected):
    assert [getattr(found, f) for f in FIELDS] == [getattr(expected, f) for f in FIELDS]
    assert found.l2_norm == pytest.approx(expected.l2_norm, rel=1e-6)


@pytest.mark.parametrize("size", [0, 1, 33, 4097, 2_200_001])
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_summary_is_what_numpy_finds(dtype, size):
    values = normal(size)
    values[1::7], values[2::31], values[3::101] = 0, math.nan, -math.inf
    tensor = values.to(dtype)
    exact = tensor.double().numpy()
    finite = np.abs(exact[np.isfinite(exact)])

    summary = sdcwatch.scan(tensor)

    assert (summary.count, summary.zero_count) == (size, (exact == 0).sum())
    assert (summary.nan_count, summary.inf_count) == (np.isnan(exact).sum(), np.isinf(exact).sum())
    assert summary.abs_max == finite.max(initial=0)
    assert summary.l2_norm == pytest.approx(np.linalg.norm(finite), rel=1e-6)
    edges = [0, *(2.0 ** (2 * b - 39) for b in range(1, 32)), math.inf]
    assert sdcwatch.Summary.bin_edges() == edges
    assert summary.histogram == np.histogram(finite[finite > 0], edges)[0].tolist()


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_the_digest_is_that_of_the_bytes_and_sees_every_bit(dtype):
    tensor = (normal(37).abs() * 9).to(dtype)
    digests = {sdcwatch.scan(tensor).digest}
    assert digests == {sdcwatch.scan(tensor.view(torch.uint8)).digest}

    for bit in range(8):
        changed = tensor.clone()
        changed.view(torch.uint8)[-1] ^= 1 << bit
        digests.add(sdcwatch.scan(changed).digest)

    assert len(digests) == 9
    assert math.isnan(sdcwatch.scan(tensor).l2_norm) == (dtype in INTEGERS)


VIEWS = {
    "transposed": lambda t: t.transpose(0, 3),
    "strided": lambda t: t[:, ::2, 1:, ::3],
    "channels last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "expanded": lambda t: t[:1, :, :1].expand(5, -1, 4, -1),
    "unaligned": lambda t: t.flatten()[1:],
    "scalar": lambda t: t[1, 1, 1, 1],
    "empty": lambda t: t[:, :0],
    "negated lazily": lambda t: torch.complex(t, t).conj().imag,
    "parameter": lambda t: torch.nn.Parameter(t).transpose(1, 2),
}


@pytest.mark.parametrize("view", VIEWS)
def test_the_digest_follows_the_logical_order(view):
    tensor = VIEWS[view](normal(3, 6, 5, 7))
    rebuilt = torch.tensor(tensor.flatten().tolist(), dtype=torch.float32)

    assert_same(sdcwatch.scan(tensor), sdcwatch.scan(rebuilt))


def test_a_complex_tensor_counts_as_its_real_and_imaginary_parts():
    tensor = torch.view_as_complex(normal(9, 2))

    assert_same(sdcwatch.scan(tensor.conj()), sdcwatch.scan(normal(9, 2) * torch.tensor([1, -1])))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "sparsify",
    [
        torch.Tensor.to_sparse,
        lambda t: t.to_sparse(sparse_dim=1),
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_sparse_csc,
        lambda t: t.to_sparse_bsr((2, 3)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sparse_tensor_has_the_summary_of_the_dense_one(sparsify, dtype):
    dense = normal(60, 45, dtype=dtype).masked_fill(normal(45, 60).T < 1, 0)
    dense[7], dense[9, 3] = 0, math.nan

    assert_same(sdcwatch.scan(sparsify(dense)), sdcwatch.scan(dense))


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_sparse_tensor_is_summed_and_never_made_dense():
    huge = torch.sparse_coo_tensor([[5, 5, 9], [7, 7, 0]], [1.0, 2.0, 4.0], (10**8, 10**8))

    summary = sdcwatch.scan(huge)

    assert (summary.count, summary.zero_count, summary.l2_norm) == (10**16, 10**16 - 2, 5)


def test_a_list_gives_a_summary_for_each_tensor_in_order():
    tensors = [normal(5), normal(0), normal(4, 4).to_sparse(), normal(3, 3, dtype=torch.half).T]

    for found, tensor in zip(sdcwatch.scan(tensors), tensors, strict=True):
        assert_same(found, sdcwatch.scan(tensor))
    assert sdcwatch.scan([]) == []
    assert_same(pickle.loads(pickle.dumps(found)), found)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (torch.empty(3, device="meta"), "on meta"),
        ([torch.ones(1), 2.0], "item 1 is a float"),
        (np.ones(3), "takes a tensor or a list of them, but got a ndarray"),
    ],
)
def test_what_cannot_be_scanned_is_refused_by_name(value, message):
    with pytest.raises(TypeError, match=message):
        sdcwatch.scan(value)


def test_a_tensor_whose_storage_was_given_back_is_refused():
    tensor = torch.ones(4096)
    tensor.untyped_storage().resize_(16)

    with pytest.raises(TypeError, match="none to read"):
        sdcwatch.scan(tensor)


def scan_with_threads():
    tensors = [normal(5_000_000), normal(9), normal(1_200_000)]
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append([(s.digest, s.l2_norm, s.kurtosis) for s in sdcwatch.scan(tensors)])
    return results


def test_the_number_of_threads_changes_no_bit(launch):
    [(one, three)] = launch(1, scan_with_threads)

    assert one == three


def scan_dtensors():
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2, 2))
    layouts = [[Shard(0), Shard(1)], [Replicate(), Shard(1)], [Shard(0), Shard(0)]]
    tensors = [distribute_tensor(normal(7, 5), mesh, placements) for placements in layouts]
    tensors.append(DTensor.from_local(normal(7, 5) / 2, mesh, [Partial(), Replicate()]))
    return sdcwatch.scan(tensors)


def test_a_dtensor_has_the_summary_of_the_whole_on_every_rank(launch):
    for summaries in launch(4, scan_dtensors):
        for summary in summaries:
            assert_same(summary, sdcwatch.scan(normal(7, 5)))


def test_the_torch_op_returns_the_summary_as_tensors():
    tensor = normal(50, 3).T.requires_grad_()
    s = sdcwatch.scan(tensor)

    reals, counts = torch.ops.sdcwatch.scan(tensor)
    many_reals, many_counts = torch.ops.sdcwatch.scan([tensor, tensor])

    assert reals.tolist() == [s.l2_norm, s.abs_max, s.kurtosis] and not reals.requires_grad
    assert [n % 2**64 for n in counts.tolist()] == [150, s.digest, 0, 0, 0, *s.histogram]
    assert many_reals[1].equal(reals) and many_counts[1].equal(counts)


def check_op():
    torch.library.opcheck(torch.ops.sdcwatch.scan.default, (normal(8, 3),))
    torch.library.opcheck(torch.ops.sdcwatch.scan.list, ([normal(8, 3), normal(2)],))
    norm = torch.compile(
        lambda t: torch.ops.sdcwatch.scan(t * 2)[0][0], fullgraph=True, backend="aot_eager"
    )
    return norm(torch.ones(4)).item()


def test_the_torch_op_passes_torchs_checks_and_compiles_whole(launch):
    assert launch(1, check_op) == [4]


def test_summaries_are_equal_if_their_tensors_bits_are():
    one, again, other = sdcwatch.scan([torch.zeros(9), torch.zeros(9), -torch.zeros(9)])

    assert one == again != other and len({one, again, other}) == 2 and one != 0
