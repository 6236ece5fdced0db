import gc
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gemmtune
from gemmtune import Config
from tests.support import child_env

pytestmark = pytest.mark.gpu

SPLIT = Config(16, 64, 64, 4, 4, is_tma_allowed=True, swap_ab=True, split_k=7)


def randn(*shape):
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def assert_is_product(c, a, b):
    torch.testing.assert_close(c.double(), a.double() @ b.double(), rtol=0.01, atol=0.05)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (randn(37, 512), randn(264, 512).T),
        lambda: (randn(3, 37, 512), randn(512, 264)),
        lambda: (randn(2, 1, 37, 64), randn(3, 64, 40)),
        lambda: (randn(512), randn(512, 40)),
        lambda: (randn(37, 512), randn(512)),
        lambda: (randn(37, 1024)[:, ::2], randn(600, 264)[:512, :100]),
        lambda: (randn(37 * 512 + 1)[1:].view(37, 512), randn(264, 512).T),
        lambda: (randn(0, 512), randn(512, 40)),
        lambda: (randn(5, 0), randn(0, 40)),
    ],
)
@pytest.mark.parametrize("prefer_vendor", [False, True])
def test_it_follows_torch_matmul_in_shape_and_value(make, prefer_vendor, steer):
    steer(prefer_vendor)
    a, b = make()
    assert_is_product(gemmtune.matmul(a, b), a, b)


def test_split_k_repeats_bit_for_bit_on_concurrent_streams_and_graphs():
    pairs = [(randn(16, 8192), randn(512, 8192).T) for _ in range(4)]
    expected = [gemmtune.matmul(a, b, config=SPLIT) for a, b in pairs]
    assert_is_product(expected[0], *pairs[0])
    graphs, captured = [torch.cuda.CUDAGraph() for _ in pairs], []
    for graph, pair in zip(graphs, pairs, strict=True):
        with torch.cuda.graph(graph):
            captured.append([gemmtune.matmul(*pair, config=SPLIT) for _ in range(20)])
    streams, eager = [torch.cuda.Stream() for _ in pairs], [[] for _ in pairs]
    torch.cuda.synchronize()
    for _ in range(50):
        for stream, graph, pair, outputs in zip(streams, graphs, pairs, eager, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
                outputs.append(gemmtune.matmul(*pair, config=SPLIT))
    torch.cuda.synchronize()
    for first, *groups in zip(expected, captured, eager, strict=True):
        assert all(torch.equal(first, c) for group in groups for c in group)


def test_a_chain_of_overlapping_launches_sees_each_result_whole():
    start, shuffle = randn(16, 2048), torch.eye(2048).roll(65, 0).to("cuda", torch.bfloat16).T
    gemmtune.matmul(start, shuffle, config=SPLIT)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        value = start
        for _ in range(100):
            value = gemmtune.matmul(value, shuffle, config=SPLIT)
    graph.replay()
    assert torch.equal(value, start.roll(65 * 100, 1))


@pytest.mark.parametrize("prefer_vendor", [False, True])
def test_it_compiles_into_one_graph_and_has_gradients(prefer_vendor, steer):
    steer(prefer_vendor)
    a, b = randn(2, 24, 256).requires_grad_(), randn(128, 256).requires_grad_()
    compiled = torch.compile(lambda x, w: gemmtune.matmul(x, w.T) * 2, fullgraph=True)
    out = compiled(a, b)
    assert_is_product(out / 2, a, b.T)
    out.sum().backward()
    assert_is_product(a.grad / 2, torch.ones_like(out), b)


@pytest.mark.parametrize(
    "mode", ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
)
def test_split_k_is_right_in_every_compile_mode(mode):
    """A new process, since the counters' first allocation is what graph trees object to."""
    done = subprocess.run(
        [sys.executable, "-c", f"from {__name__} import *; check_compiled({mode!r})"],
        env=child_env(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


def check_compiled(mode):
    gemmtune.Recommendation.prefer_vendor = False  # this process is only for our kernel

    def layer(x, w):
        return gemmtune.matmul(x, w.T, config=SPLIT) + gemmtune.matmul(x, w.T)

    compiled, weight = torch.compile(layer, mode=mode, fullgraph=True), randn(1024, 8192) / 64
    for rows in (16, 16, 16, 16, 24, 24, 24):
        x = randn(rows, 8192)
        assert_is_product(compiled(x, weight) / 2, x, weight.T)


def test_threads_that_have_never_used_the_gpu_can_multiply_at_once():
    pairs = [(randn(16, 8192), randn(512 + 64 * index, 8192).T) for index in range(8)]
    expected = [gemmtune.matmul(*pair, config=SPLIT) for pair in pairs[:4]]
    torch.cuda.synchronize()

    def repeat(index):
        with torch.cuda.stream(torch.cuda.Stream() if index % 2 else None):
            results = [gemmtune.matmul(*pairs[index], config=SPLIT) for _ in range(200)]
            return results[0] if all(torch.equal(results[0], c) for c in results) else None

    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(repeat, range(8)))
    torch.cuda.synchronize()
    assert all(map(torch.equal, expected, found))
    for c, pair in zip(found, pairs, strict=True):
        assert_is_product(c, *pair)


def test_a_graph_still_runs_after_thousands_of_other_shapes():
    a, b, config = randn(16, 8192), randn(512, 8192).T, SPLIT._replace(num_stages=3)
    gemmtune.matmul(a, b, config=config)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        c = gemmtune.matmul(a, b, config=config)
    tall, small = randn(8500, 64), randn(64, 64).T
    for m in range(100, 8500):
        gemmtune.matmul(tall[:m], small, config=Config(64, 64, 64, 4, 2))
    gc.collect()
    graph.replay()
    assert_is_product(c, a, b)


def test_the_vendor_library_runs_where_it_measured_faster():
    from gemmtune.tuner.gpu.local import local_device
    from gemmtune.tuner.results import shipped_measurements, winners

    here = [won for won in winners(shipped_measurements()) if won.device == local_device().name]
    plain = [won for won in here if re.fullmatch(r"\S+ bf16 nt", str(won.problem))]
    if not plain:
        pytest.skip("nothing is measured for this GPU")
    plain.sort(key=lambda won: won.baseline_us / won.time_us)
    for winner, is_ours in ((plain[0], False), (plain[-1], True)):
        a, b = (
            randn(winner.problem.m, winner.problem.k),
            randn(winner.problem.n, winner.problem.k).T,
        )
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
            c = gemmtune.matmul(a, b)
        assert ("aten::mm" not in {event.name for event in trace.events()}) is is_ours
        assert_is_product(c, a, b)


def test_the_pruner_leaves_an_existing_autotuner_a_few_configs():
    import triton

    from benchmarks.peers import launch_plain, plain_gemm, tutorial_configs

    pruning = {"early_config_prune": gemmtune.triton_pruner(top=2)}
    kernel = triton.autotune(tutorial_configs(), ["M"], prune_configs_by=pruning)(plain_gemm)
    a, b, c = randn(100, 512), randn(264, 512).T, randn(100, 264)
    launch_plain(kernel, a, b, c)
    assert len(kernel.configs_timings) == 2
    assert_is_product(c, a, b)
