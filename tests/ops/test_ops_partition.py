import ops_reference as reference
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ops_reference import BITS, DTYPES, assert_same, awkward, heavy_tailed, misaligned
from ops_targets import seeded, statistical

from zeropp.formats import QUANT_GROUP, message_bytes
from zeropp.ops.partition import decode, encode, fingerprint, pack, reassemble

dtypes = st.sampled_from(DTYPES)
sizes = st.sampled_from([0, 1, 7, 8, 9, 127, 128, 129, 256, 300, 2049])
gaps_and_sizes = st.lists(st.tuples(sizes, sizes), max_size=6)


def awkward_values(numel, dtype, seed):
    return awkward(numel // QUANT_GROUP + 1, dtype, seed)[:numel]


def lay_out(layout, dtype, seed):
    tensors, offsets, end = [], [], 0
    for index, (gap, size) in enumerate(layout):
        tensors.append(awkward_values(size, dtype, seed + index))
        offsets.append(end + gap)
        end += gap + size
    return tensors, offsets, end


def hashes(values, device):
    out = torch.empty(-(-len(values) // QUANT_GROUP), dtype=torch.int32, device=device)
    fingerprint(values.to(device), out)
    return out.cpu()


@seeded
@given(gaps_and_sizes, sizes, dtypes, dtypes, st.booleans(), st.integers(0, 999))
def test_pack(device, layout, tail, dtype, out_dtype, add, seed):
    tensors, offsets, end = lay_out(layout, dtype, seed)
    old = awkward_values(end + tail, out_dtype, seed + 50)
    out = misaligned(old, device, seed % 2)
    pack([misaligned(t, device, seed % 3) for t in tensors], offsets, out, scale=0.3, add=add)
    expected = old.float() if add else torch.zeros(len(old))
    for tensor, offset in zip(tensors, offsets):
        expected[offset : offset + len(tensor)] += tensor.float() * 0.3
    assert_same(out, expected.to(out_dtype))


def test_pack_takes_thousands_of_parameters_of_any_shape(device):
    tensors = [torch.randn(index % 5, 3, device=device).requires_grad_() for index in range(2000)]
    out = torch.ones(2000, 16, device=device)
    pack(tensors, range(0, 32000, 16), out)
    rows = [torch.nn.functional.pad(t.detach().flatten(), (0, 16 - t.numel())) for t in tensors]
    assert_same(out, torch.stack(rows))


@seeded
@given(gaps_and_sizes, dtypes, dtypes, st.integers(0, 999))
def test_reassemble_in_any_order_leaves_the_rest(device, layout, dtype, out_dtype, seed):
    pieces, offsets, end = lay_out(layout, dtype, seed)
    expected = awkward_values(end + 5, out_dtype, seed + 50)
    out = misaligned(expected, device)
    reassemble([piece.to(device) for piece in pieces[::-1]], offsets[::-1], out)
    for piece, offset in zip(pieces, offsets):
        expected[offset : offset + len(piece)] = piece
    assert_same(out, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_casts_round_as_torch_does_at_every_value_and_tie(device, dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    wide = torch.empty(len(every), device=device)
    pack([every.to(device)], [0], wide)
    assert_same(wide, every.float())

    ties = (every.double() / 2 + every.roll(1).double() / 2).float()
    ties = torch.cat([ties, torch.tensor([65520.0, -65520.0, 3.3961775e38])])  # with infinity
    values = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2)])
    narrow = torch.empty(len(values), dtype=dtype, device=device)
    pack([values.to(device)], [0], narrow)
    assert_same(narrow, values.to(dtype))


@pytest.mark.parametrize("bits", BITS)
@seeded
@given(dtypes, st.none() | dtypes, st.integers(1, 19), st.integers(0, 999))
def test_encode_gives_the_reference_bytes(device, bits, dtype, base_dtype, groups, seed):
    values = awkward(groups, dtype, seed)
    base = base_dtype and (values.float() * 0.99).to(base_dtype)
    out = torch.full((message_bytes(len(values), bits),), 0xAB, dtype=torch.uint8, device=device)
    encode(misaligned(values, device, seed % 3), out, bits, base=base_dtype and base.to(device))
    sent = values if base is None else values.to(base_dtype).float() - base.float()
    assert_same(out, reference.encode(sent, bits, unbiased=False))


@pytest.mark.parametrize("bits", BITS)
@seeded
@given(dtypes, st.integers(1, 11), st.integers(1, 3), st.booleans(), st.integers(0, 999))
def test_decode(device, bits, dtype, groups, count, add, seed):
    rows = [reference.encode(awkward(groups, dtype, seed + row), bits) for row in range(count)]
    old = awkward(groups * count, dtype, seed + 9)
    out = misaligned(old, device, seed % 3)
    decode(torch.stack(rows).to(device), out, bits, add=add)
    decoded = torch.cat([reference.decode(row, groups * QUANT_GROUP, bits) for row in rows])
    assert_same(out, (decoded + old if add else decoded).to(dtype))


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("persistence", [0.0, 0.99])
@statistical
@pytest.mark.slow
def test_a_bf16_replica_follows_its_master_as_closely_as_rounding_does(device, bits, persistence):
    master = (heavy_tailed(16 * QUANT_GROUP) * 0.02).to(device)
    replica, direction = master.bfloat16(), torch.zeros_like(master)
    message = torch.empty(message_bytes(len(master), bits), dtype=torch.uint8, device=device)
    for noise in heavy_tailed(1000 * len(master), seed=1).to(device).reshape(1000, -1):
        master -= 1e-5 * direction.lerp_(noise, 1 - persistence).sign()
        encode(master, message, bits, base=replica)
        decode(message[None], replica, bits, add=True)
    assert (replica - master).norm() <= 1.1 * (master.bfloat16() - master).norm()


@pytest.mark.parametrize("dtype", DTYPES)
def test_fingerprint_is_the_same_on_every_target(device, dtype):
    values = heavy_tailed(5 * QUANT_GROUP + 3).to(dtype)
    words = torch.nn.functional.pad(values.float(), (0, QUANT_GROUP - 3)).numpy().view("uint32")
    keys = ((2 * torch.arange(QUANT_GROUP) + 1) * 0x9E3779B1).numpy().astype("uint32")
    mixed = (words ^ words >> 16).reshape(-1, QUANT_GROUP) * keys
    expected = (mixed ^ mixed >> 15).sum(1, dtype="uint32").view("int32")
    assert_same(hashes(values, device), torch.from_numpy(expected))


@pytest.mark.parametrize("dtype", DTYPES)
def test_fingerprint_notices_the_edits_that_people_make(device, dtype):
    groups = heavy_tailed(QUANT_GROUP * QUANT_GROUP).to(dtype).reshape(QUANT_GROUP, QUANT_GROUP)
    one_ulp, swapped = groups.clone(), groups.clone()
    one_ulp.diagonal().copy_(groups.diagonal().nextafter(groups.diagonal() * 2))
    swapped[:, [3, 11]] = groups[:, [11, 3]]
    before = hashes(groups.flatten(), device)
    for edited in (one_ulp, swapped, -groups, groups * 2, groups.roll(1, 1), groups * 0):
        assert_same(hashes(edited.flatten(), device) != before, (edited != groups).any(1))


def test_bfloat16_is_rounded_to_nearest_even_at_every_edge(device):
    highs = torch.cat(
        [torch.arange(0, 1 << 16, 61), torch.tensor([0x7F7F, 0xFF7F, 0x7FFF, 0xFFFF])]
    )
    lows = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    values = (highs[:, None] << 16 | lows).flatten().int().view(torch.float32)
    pack(
        [values.to(device)],
        [0],
        out := torch.empty_like(values, dtype=torch.bfloat16, device=device),
    )
    assert_same(out, values.bfloat16())
