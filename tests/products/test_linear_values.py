"""`linear` against float64, by the four rules of docs/linear.md."""

import ctypes
import mmap
from pathlib import Path

import oracle
import products
import pytest
import torch
import torch.nn.functional as F
import weights
from backends import CPU_KERNELS, TRITON, Backend, cpu_threads
from oracle import assert_same_bits
from products import DTYPES, HALVES, activations, assert_accurate, check_linear, fuses, linear, make

import fusedops
from fusedops import PackedWeight
from fusedops._formats.bit_streams import as_words
from fusedops._triton_kernels.facts.kernels.products import PRODUCTS, Linear

every_format = pytest.mark.parametrize("name", weights.MAKERS)


def ones(n, k, scale=1.0, code=1):
    return PackedWeight.affine(torch.full((n, k), code, dtype=torch.int8), scale, None, [n, k])


@every_format
def test_one_hot_rows_give_the_weights(backend, name):
    weight = make(name, 19, 384 if backend.path == "interpreter" else 768)
    k = weight.shape[1]
    columns = torch.arange(k) if backend.path != "interpreter" else torch.arange(16) * 37 % k
    for dtype in products.some_dtypes(backend, name):
        expected, x = weights.dense(weight, dtype).T[columns], torch.eye(k, dtype=dtype)[columns]
        result = linear(backend, x, weight, batch_invariant=True, fused=fuses(backend, name, dtype))
        products.assert_within_ulps(result, expected)
        if backend.path != "interpreter":
            singly = torch.stack([linear(backend, row, weight) for row in x[::29]])
            if backend == Backend("cpu", "reference"):
                # This is PyTorch's product, which drops subnormals with bfloat16 instructions.
                dense = weights.dense(weight, dtype)
                assert_same_bits(singly, torch.stack([F.linear(row, dense) for row in x[::29]]))
            else:
                products.assert_within_ulps(singly, expected[::29])


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if at % 2 else ())
        for at, name in enumerate(weights.MAKERS)
    ],
)
def test_no_less_accurate_than_dense(backend, name):
    is_slow = backend.path == "interpreter"
    weight = make(name, 40, 768) if is_slow else make(name, 300, 2624)
    for dtype in products.some_dtypes(backend, name + "!"):
        for tokens in [7] if is_slow else [1, 2, 8, 9, 29]:
            fused = fuses(backend, name, dtype) and not (
                backend.runs_triton and k_is_odd(name, weight)
            )
            check_linear(backend, weight, tokens, dtype, fused, outliers=tokens % 2 == 0)


def k_is_odd(name, weight):
    """Whether the rows of a stream end inside 16 bytes."""
    is_stream = name.startswith(("int", "packed", "mlx")) and "packed" in weight.tensors
    return is_stream and weight.packed.shape[-1] % 4 != 0


@every_format
def test_a_row_keeps_its_bits(backend, name):
    """Rules 3 and 4: on every run, with any threads, and on request in any batch."""
    products.skip_in_interpreter(backend)
    weight, threads = make(name, 600, 1024), torch.get_num_threads()
    for dtype in (torch.bfloat16, torch.float32):
        fused = fuses(backend, name, dtype)
        x, bias, whole = check_linear(backend, weight, 70, dtype, fused, batch_invariant=True)
        for rows in (slice(3, 4), slice(5, 12), slice(50, 66)):
            part = linear(backend, x[rows], weight, bias, batch_invariant=True)
            assert_same_bits(part, whole[rows])
        if fused and backend.path != "reference":
            results = []
            for count in (1, 3, threads):
                with cpu_threads(count):
                    results.append(
                        torch.cat([linear(backend, x[:rows], weight) for rows in (1, 9)])
                    )
            assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("qtype", weights.REAL_GGUF_TYPES)
def test_weights_that_llama_cpp_encoded(backend, qtype):
    products.skip_in_interpreter(backend)
    weight = weights.real_gguf(qtype)
    for dtype in DTYPES:
        for tokens, outliers in [(1, False), (64, False), (64, True)]:
            x = activations((64, 768), weights.dense(weight), dtype, outliers)
            parts = [
                linear(backend, rows, weight, fused=fuses(backend, qtype, dtype))
                for rows in x.split(min(tokens, 32))
            ]
            assert_accurate(torch.cat(parts), x, weights.dense(weight))


def test_the_formats_above_reach_every_gpu_kernel():
    listed = {variant for variant in PRODUCTS if isinstance(variant, Linear)}
    if TRITON.device == "cpu":  # the others differ in their constants, and take too long
        listed = {variant for variant in listed if (variant.x, variant.tokens) == ("bfloat16", 8)}
    ran = set()
    for name in products.FUSED:
        weight = products.on(TRITON.device, make(name, 1, 256))
        for x, tokens in {(variant.x, variant.tokens) for variant in listed}:
            rows = torch.ones(tokens, 256, dtype=getattr(torch, x), device=TRITON.device)
            with TRITON.forced():
                ran |= set(
                    fusedops.explain(fusedops.linear, rows, weight, batch_invariant=True).kernels
                )
    products.assert_reached(ran, listed)


def test_the_sum_is_not_in_16_bits(backend):
    x = torch.full((1, 256), 100, dtype=torch.float16)
    assert linear(backend, x, ones(3, 256, 2.0**-8, 7), fused=True).tolist() == [[700] * 3]


def test_the_parts_of_k_are_added_in_float32(backend):
    x = torch.zeros(4096, dtype=torch.float16)
    x[0], x[1024], x[2048] = 2048, 1, 1
    for _ in range(1 if backend.path == "interpreter" else 20):
        assert linear(backend, x, ones(2, 4096), fused=True).tolist() == [2050, 2050]


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "awq", "nf4"])
def test_no_run_differs(backend, name):
    products.skip_in_interpreter(backend)
    weight = weights.make(name, 512, 4096 if backend.device == "cuda" else 256)
    x = torch.eye(weight.shape[1], dtype=torch.bfloat16)[:: weight.shape[1] // 64]
    first = linear(backend, x, weight, fused=True, batch_invariant=True)
    products.assert_within_ulps(first, weights.dense(weight, x.dtype).T[x.argmax(1)])
    for _ in range(100 if backend.device == "cuda" else 3):
        assert torch.equal(linear(backend, x, weight, batch_invariant=True), first)


@pytest.mark.parametrize("k", [32, 96, 288])
def test_nothing_after_a_row_enters_its_sum(backend, k):
    """What follows x and each row of the weight is NaN."""
    x = torch.full((2, k + 256), torch.nan, dtype=torch.bfloat16)
    x[:, :k] = 1
    block = torch.tensor([0, 0x3C] + [1] * 32, dtype=torch.uint8)
    data = torch.cat([block.repeat(5, k // 32), torch.full((5, 340), 0xFF, dtype=torch.uint8)], 1)
    fp8 = torch.full((5, k + 256), torch.nan)
    fp8[:, :k] = 1
    for weight in (
        PackedWeight.gguf(data[:, :-340], "Q8_0"),
        PackedWeight.affine(fp8.to(torch.float8_e4m3fn)[:, :k], 1.0, None, [5, k]),
    ):
        for tokens in (1, 2):
            assert (
                linear(backend, x[:tokens, :k], weight, fused=True).tolist() == [[k] * 5] * tokens
            )


def at_the_end_of_a_page(tensor):
    """The next page cannot be read."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    guard = ctypes.c_void_p(memory.data_ptr() + size)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return memory[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize(
    "name", ["Q4_0", "Q6_K", "MXFP4", "nf4", "nvfp4", "gptq3", "awq", "int4", "fp8"]
)
def test_nothing_is_read_past_the_last_row(backend, name):
    if backend.device != "cpu":
        pytest.skip("`make memcheck` covers a GPU")
    weight = torch.utils._pytree.tree_map(at_the_end_of_a_page, make(name, 5, 320))
    dense = weights.dense(weight)
    for tokens in (1, 3, 33):
        x = at_the_end_of_a_page(activations((tokens, dense.shape[1]), dense, torch.bfloat16))
        result = linear(backend, x, weight, fused=True)
        torch.testing.assert_close(
            result.float(), x.float() @ dense.T, rtol=0.02, atol=0.02 * result.abs().max()
        )


def nibbles_in_groups(n, k, group):
    """Counted from zeros, as levels whose blocks run on from row to row, and in groups of 16."""
    groups, blocks = -(-k // group), -(-n * k // group)
    words, zeros = (
        oracle.random_bits(shape, torch.int32) for shape in [(n, k // 8), (n // 8, groups)]
    )
    scales, codes = oracle.random_values((n, groups), torch.float32), words.view(torch.uint8)
    levels = oracle.random_values((16,), torch.float32)
    yield PackedWeight.pack_quantized(words, scales, zeros, 4, group, k)
    yield PackedWeight.bnb4(codes.flatten(), scales.flatten()[:blocks], levels, group, [n, k])
    yield weights.make("nvfp4", n, k)


@pytest.mark.parametrize("backend", CPU_KERNELS, ids=lambda backend: backend.path)
@pytest.mark.parametrize("group", [16, 24, 32, 48, 96, 128])
@pytest.mark.parametrize("k", [80, 96, 2112, 2128])
def test_nibbles_in_any_groups(backend, k, group):
    for weight in nibbles_in_groups(16, k, group):
        assert_same_bits(backend.run(weight.dequantize), weights.dense(weight))
        for tokens in (1, 5):
            check_linear(backend, weight, tokens, torch.float32, fused=True)


@pytest.mark.parametrize("name", ["Q4_K", "nf4", "gptq4"])
@pytest.mark.parametrize("tokens", [1, 12])
def test_cpu_threads_take_each_row_once(name, tokens):
    weight = make(name, 9000, 256)
    dense = weights.dense(weight)
    x, results = activations((tokens, 256), dense, torch.float32), []
    for count in (1, 2, 7):
        with cpu_threads(count):
            results.append(fusedops.linear(x, weight, out=torch.full((tokens, len(dense)), 1e9)))
    assert_accurate(results[0], x, dense, None, None)
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize(("k", "group"), [(96, 1), (288, 7), (512, 1), (544, 1), (4096, 32)])
def test_any_number_of_groups_in_g_idx(backend, k, group):
    """Above 512 no GPU kernel has room for their scales."""
    weight = weights.with_g_idx(40, k, group, scales=torch.float32)
    fused = k <= 512 * group or not backend.runs_triton
    check_linear(backend, weight, 9, torch.float16, fused, outliers=True)


def test_g_idx_outside_the_groups_raises_on_a_cpu_and_is_clamped_on_a_gpu(backend):
    packed, scales, zeros, g_idx = weights.with_g_idx(16, 256).tensors.values()
    wild = torch.where(g_idx == 0, -(2**31), torch.where(g_idx == 3, 2**31 - 1, g_idx))
    x = torch.randn(2, 256, dtype=torch.bfloat16)
    results = (
        linear(
            backend,
            x,
            PackedWeight.pack_quantized(packed, scales, zeros, 4, 64, 256, groups),
            fused=True,
        )
        for groups in (wild, g_idx)
    )
    if backend.device == "cpu" and not backend.runs_triton:
        with pytest.raises(
            RuntimeError, match=r"g_idx has the value .*, but the weight has 4 groups"
        ):
            next(results)
    else:
        assert_same_bits(*results)


def _with_a_dead_column(name, n, k):
    """Column 5 is zero. Integer codes hold their zero point there, which is not 0."""
    if name in ("Q4_0", "Q8_0", "int4", "nf4"):
        return fusedops.pack(torch.randn(n, k).index_fill(1, torch.tensor(5), 0) / 50, name)
    group = 1024 if name.endswith("by_row") else 128
    codes, zeros = torch.randint(16, (n, k)), torch.randint(6, 10, (n, k // group))
    codes[:, 5], scales = zeros[:, 0], (torch.rand(zeros.shape) / 100 + 0.01).half()
    scales = (scales * 4096).round() / 4096  # so that a multiple is exact
    if name == "mlx":
        return PackedWeight.mlx(as_words(codes, 4, -1), scales, -zeros * scales, 4, group)
    order = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7] if name == "awq" else [*range(8)])
    qweight, qzeros = (
        as_words(values.T.unflatten(1, (-1, 8))[..., order].flatten(1), 4, -1).contiguous()
        for values in (codes, zeros)
    )
    if name == "awq":
        return PackedWeight.awq(qweight, scales.T.contiguous(), qzeros, group)
    qweight = as_words(codes, 4, -1).T.contiguous()
    return PackedWeight.gptq(qweight, scales.T.contiguous(), qzeros, None, 4, group, 2)


@pytest.mark.parametrize(
    "name", ["gptq", "gptq_by_row", "awq", "mlx", "int4", "Q4_0", "Q8_0", "nf4"]
)
def test_an_outlier_where_the_weights_are_zero(backend, name):
    products.skip_in_interpreter(backend)
    torch.manual_seed(0)
    weight = _with_a_dead_column(name, 256, 1024)
    dense = weights.dense(weight)
    assert not dense[:, 5].any()
    for dtype in products.HALVES if backend.runs_triton else products.DTYPES:
        for tokens in (1, 12):
            x = torch.randn(tokens, 1024).index_fill(1, torch.tensor(5), 3e4).to(dtype)
            if backend.path != "reference":
                products.assert_accurate(linear(backend, x, weight, fused=True), x, dense)


def test_a_ragged_last_group(backend):
    q = torch.tensor([[1], [2]], dtype=torch.int8).expand(2, 48).contiguous()
    weight = PackedWeight.affine(q, torch.ones(2, 2), None, [1, 32])
    for dtype in DTYPES:
        assert linear(backend, torch.ones(48, dtype=dtype), weight).tolist() == [48, 96]


@pytest.mark.parametrize("dtype", HALVES, ids=oracle.name)
def test_every_fp8_code_and_a_nan_among_them(backend, dtype):
    q = torch.zeros(256, 32, dtype=torch.uint8)
    q[:, 0] = torch.arange(256)
    q = q.view(torch.float8_e4m3fn)
    x = torch.eye(32, dtype=dtype)[0]
    result = linear(backend, x, PackedWeight.affine(q, 1.0, None, [1, 32]), fused=True)
    torch.testing.assert_close(result, q[:, 0].to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_a_table_that_float16_cannot_hold(backend, size):
    tensors = weights.make("fp4", 16, 64).tensors
    tensors |= {"code": tensors["code"] * size, "absmax": tensors["absmax"] / size}
    weight = PackedWeight.bnb4(**tensors, blocksize=64, shape=[16, 64])
    check_linear(backend, weight, 8, torch.float16, fused=True)


@pytest.mark.parametrize("n, k", [(0, 64), (3, 0), (1, 1), (7, 33), (5, 72), (3, 2050)])
@pytest.mark.parametrize("name", ["nf4", "int8", "int3", "F16"])
def test_any_size(backend, name, n, k):
    weight = weights.make(name, n, k)
    dense = weights.dense(weight)
    for tokens in (0, 1, 3):
        x = torch.linspace(-1, 2, tokens * k).view(tokens, k)
        bias = torch.arange(float(n))
        for invariant in (False, True):
            result = linear(backend, x, weight, bias, batch_invariant=invariant)
            torch.testing.assert_close(result, x @ dense.T + bias, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("tokens", [2, 40])
def test_any_layout(backend, tokens):
    """With 40 tokens in each of two batches, some paths dequantize first."""
    if tokens > 2:
        products.skip_in_interpreter(backend)
    weight = weights.make("Q4_0", 24, 64)
    dense = weights.dense(weight)
    whole = activations((2, tokens, 129), dense, torch.bfloat16)
    bias = activations((48,), dense, torch.bfloat16)[::2]
    dense_on = backend.device if tokens > 2 or backend.path == "reference" else None
    turned = whole[..., :64].transpose(0, 1).contiguous().transpose(0, 1)
    for x in (
        whole[..., 1:65],
        whole[..., :128:2],
        turned,
        whole[:1, :1, :64].expand(2, tokens, 64),
    ):
        assert_accurate(linear(backend, x, weight, bias), x, dense, bias, dense_on)
    for view in (
        lambda tensor: tensor[..., :24],
        lambda tensor: tensor[..., ::2],
        lambda tensor: tensor.view(tokens, 2, 48).transpose(0, 1)[..., :24],
    ):
        around = torch.full((2, tokens, 48), 7, dtype=torch.bfloat16, device=backend.device)
        out = view(around)
        assert_accurate(
            linear(backend, turned, weight, bias, out=out), turned, dense, bias, dense_on
        )
        assert_accurate(out.cpu(), turned, dense, bias, dense_on)
        out.fill_(7)
        assert (around == 7).all()


@pytest.mark.parametrize("name", ["Q4_K", "Q8_0", "mxfp4", "int4", "gptq4", "awq", "int8"])
def test_a_weight_with_gaps_or_an_odd_start(backend, name):
    def with_gaps(tensor):
        return (
            tensor.view(oracle.SAME_WIDTH[tensor.itemsize])
            .repeat_interleave(2, -1)
            .view(tensor.dtype)[..., 1::2]
        )

    weight = weights.make(name, 64, 512)
    gapped = torch.utils._pytree.tree_map(with_gaps, weight)
    check_linear(backend, gapped, 3, torch.bfloat16, fused=not backend.runs_triton)
    check_linear(
        backend, weight.narrow(0, 32, 32).narrow(1, 256, 256), 8, torch.bfloat16, fused=True
    )


def test_rows_that_overlap(backend):
    weight = PackedWeight.gguf(weights.make("Q8_0", 1, 96).data.expand(20, -1), "Q8_0")
    check_linear(backend, weight, 3, torch.bfloat16, fused=not backend.runs_triton)


def test_many_tokens_may_take_the_dense_weight(backend):
    products.skip_in_interpreter(backend)
    weight = weights.make("Q4_K", 64, 512)
    check_linear(backend, weight, 64, torch.float32, fused=not backend.runs_triton)
    check_linear(backend, weight, 300, torch.float32, fused=not backend.runs_triton)
    check_linear(backend, weight, 300, torch.bfloat16, fused=None)


@pytest.mark.parametrize("backend", CPU_KERNELS, ids=lambda backend: backend.path)
@pytest.mark.parametrize("dtype", DTYPES, ids=oracle.name)
def test_a_cpu_leaves_only_bfloat16_to_torch_and_only_on_amd_with_its_instructions(backend, dtype):
    cpu = Path("/proc/cpuinfo").read_text()
    is_native = backend.path == "avx512" and "avx512_bf16" in cpu and "AuthenticAMD" in cpu
    is_native &= dtype == torch.bfloat16
    check_linear(backend, weights.make("Q4_K", 64, 512), 300, dtype, fused=not is_native)
