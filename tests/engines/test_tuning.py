"""Tuning and auditing through the vLLM adapter, on the interpreter, with a stand-in for vLLM."""

import contextlib
import itertools
import json
import random
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import triton

import gemmtune
from gemmtune.tuner.devices import find_device
from gemmtune.tuner.errors import InputError
from gemmtune.tuner.gpu.runner import CallableRunner
from gemmtune.tuner.interception import intercepted
from gemmtune.tuner.kernels.engines import Engine
from gemmtune.tuner.kernels.engines.device.adapting import Loader, Parts
from gemmtune.tuner.kernels.engines.kernels import nearest_key, paired, unpaired
from gemmtune.tuner.ops.comparison import count_outside_by_row
from gemmtune.tuner.ops.moe import MoeLayer
from gemmtune.tuner.ops.moe.tensors import make_inputs, reference, tolerance
from gemmtune.tuner.ops.scaled import ScaledProduct
from gemmtune.tuner.ops.scales import Scales, Scaling
from gemmtune.tuner.results import all_standings, read_results
from gemmtune.tuner.search.testbed import Candidate
from gemmtune.tuner.tables import FOLDER_FORMATS
from gemmtune.tuner.tables.folders import export_folder
from gemmtune.tuner.tuning.engine_tuning import EngineTuning
from gemmtune.tuner.values import DType, Knobs, Stage, Status
from gemmtune.tuner.workloads.engines import Serving
from tests.gpu.interpreted import interpreted
from tests.support import ROOT, child_env, run_cli

H100 = find_device("h100")
STAND_IN = ROOT / "tests/engines/stand_in"
MODEL = {
    "model_type": "qwen3_moe",
    "torch_dtype": "bfloat16",
    "hidden_size": 128,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "vocab_size": 128,
}
TABLE = "E=4,N=128,device_name=NVIDIA_H100_80GB_HBM3.json"
DEFAULT = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 8}


@pytest.fixture
def model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODEL))
    return tmp_path / "config.json"


def interpreting(*arguments, cwd, **env):
    env = child_env(DEVICE="h100", **env)
    env["PYTHONPATH"] += f":{STAND_IN}"
    command = [sys.executable, "-m", "tests.gpu.tune_interpreted", *map(str, arguments)]
    return subprocess.run(
        [*command, "--jobs", "1"], cwd=cwd, env=env, capture_output=True, text=True
    )


def test_a_table_is_tuned_exported_and_audited(model, tmp_path):
    options = [
        "--kernel",
        "vllm.moe",
        "--tokens",
        "1,4",
        "--strategy",
        "sample",
        "--samples",
        "2",
        "--json",
    ]
    done = interpreting("tune", model, "--engine", "vllm", *options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)["results"]
    assert [row["problem"]["params"]["m"] for row in results] == [1, 4, 2, 3]
    assert all(row["time_us"] <= row["baseline_us"] for row in results)
    records = list(read_results(tmp_path / "results.jsonl"))
    assert sum(r.config == DEFAULT and r.stage is Stage.FINAL for r in records) == 4
    # The shipped row leaves an element unwritten, which reused memory would hide.
    wrong = [record for record in records if record.status is Status.WRONG_RESULT]
    assert [record.config["GROUP_SIZE_M"] for record in wrong] == [7] * 4

    run_cli("export", "results.jsonl", "--format", "vllm", "--out", "tables", cwd=tmp_path)
    assert list(json.loads((tmp_path / "tables" / TABLE).read_text())) == ["1", "2", "3", "4"]

    (tmp_path / TABLE).write_text(json.dumps({"1": DEFAULT | {"GROUP_SIZE_M": 7}}))
    done = interpreting("audit", TABLE, "--model", model, "--json", cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    ((row,),) = (table["rows"] for table in json.loads(done.stdout)["tables"])
    assert row["verdict"] == "wrong_result"
    assert row["best_us"] <= row["default_us"]


def test_a_missing_or_changed_engine_gets_one_line(model, tmp_path):
    done = run_cli("tune", model, "--engine", "sglang", cwd=tmp_path)
    assert done.returncode == 2
    assert done.stderr.endswith("runs SGLang's own code, and SGLang is not installed\n")
    options = ["--engine", "vllm", "--kernel", "vllm.moe"]
    done = interpreting("tune", model, *options, cwd=tmp_path, STAND_IN_IGNORES_ROWS="1")
    assert done.returncode == 2
    assert "differs from 0.36.0" in done.stderr.splitlines()[-1]
    assert not list(read_results(tmp_path / "results.jsonl"))


@pytest.mark.parametrize("tokens", [1, 2048])
def test_rounding_to_one_byte_is_right_for_any_number_of_tokens_and_a_skipped_step_is_not(tokens):
    torch.manual_seed(0)
    layer = MoeLayer(tokens, 1, 8192, 512, 1, dtype=DType.I8, scales=Scales(Scaling.CHANNEL))
    inputs = make_inputs(layer.problem(), torch.device("cpu"), 0)
    up, down = (w.values[0].float() * w.scales[0] for w in vars(inputs.weights).values())

    def wrong_elements(k):
        gate, inner = (inputs.x[:, :k].float() @ up[:, :k].T).chunk(2, 1)
        inner = inner * torch.nn.functional.silu(gate)
        scale = inner.abs().amax(1, keepdim=True) / 127
        output = ((inner / scale).round() * scale) @ down.T
        return count_outside_by_row(output, reference(inputs), tolerance(layer.problem()))

    assert wrong_elements(512) == 0 < wrong_elements(512 - 8)


def test_every_kind_of_layer_agrees_with_the_reference():
    layer = MoeLayer(5, 4, 128, 256, 2)
    problems = [
        ("vllm.moe", replace(layer, ep=4, skew=1.0)),
        ("vllm.moe", replace(layer, gated=False)),
        ("vllm.moe", replace(layer, weight_bits=8)),
        *(
            ("vllm.moe", replace(layer, weight_bits=bits, group=32, zero_points=zero_points))
            for bits in (4, 8)
            for zero_points in (False, True)
        ),
        ("vllm.block_fp8", ScaledProduct(5, 256, 384, Scales.per_block())),
        *(
            ("vllm.moe", replace(layer, dtype=DType.F8E4M3, scales=scales))
            for scales in (Scales(Scaling.TENSOR), Scales(Scaling.CHANNEL), Scales.per_block())
        ),
    ]

    backend = interpreted("h100")
    backend = backend._replace(env=(*backend.env, ("PYTHONPATH", f"{ROOT}:{STAND_IN}")))
    with CallableRunner(["vllm.moe", "vllm.block_fp8"], 0, 60, backend) as runner:
        for kernel, shape in problems:
            default = runner.rivals(shape.problem(), kernel)[0]
            timing = runner.measure(shape.problem(), Candidate(kernel, default), 0)
            grouped = {"BLOCK_SIZE_M": 16, "GROUP_SIZE_M": 8, "SPLIT_K": 1}
            assert default == (grouped if getattr(shape, "group", 0) else DEFAULT)
            assert timing.status is Status.OK, shape


def test_skew_favours_the_first_experts_and_shared_ones_take_every_token():
    layer = MoeLayer(2000, 9, 16, 16, 3, shared_experts=1)
    for skew, (least, most) in ((0.0, (0.8, 1.25)), (1.0, (3, 10))):
        torch.manual_seed(0)
        chosen = make_inputs(replace(layer, skew=skew).problem(), "cpu", 0).local_experts
        counts = chosen.flatten().bincount().tolist()
        assert counts[8] == 2000
        assert least < counts[0] / counts[7] < most
        assert all(len(set(row)) == 3 for row in chosen.tolist())


def test_a_mamba_table_is_tuned_from_a_log_exported_and_linted(tmp_path):
    name = "headdim=8,dstate=16,device_name=NVIDIA_H100_80GB_HBM3,cache_dtype=float16.json"
    (tmp_path / "log").write_text(f"Config file not found at /c/{name}")
    options = ["--engine", "vllm", "--tokens", "1,2", "--json"]
    done = interpreting("tune", "log", *options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    records = list(read_results(tmp_path / "results.jsonl"))
    assert {record.status for record in records} == {Status.OK}
    finals = {tuple(record.config.values()) for record in records if record.stage is Stage.FINAL}
    assert finals >= {(4, 4), (16, 1)}
    export_folder(FOLDER_FORMATS["vllm"], list(all_standings(records)), tmp_path, H100)
    assert list(json.loads((tmp_path / name).read_text())) == ["64", "128"]
    assert gemmtune.lint(tmp_path / name) == []


def test_tables_that_would_not_be_read_are_left_out_unless_asked_for(model, caplog):
    def ops(*only, card=H100):
        tuning = EngineTuning([model], Serving.parse("vllm", tokens="16"), only)
        return {problem.op for problem in next(tuning.phases([card], lambda *_: None)).counts}

    with pytest.raises(InputError, match=r"nothing to tune.*--kernel vllm\.moe"):
        ops()
    assert "runs FlashInfer by default" in caplog.text
    assert ops("vllm.moe") == ops(card=find_device("a100")) == {"moe"}
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    model.write_text(json.dumps(MODEL | {"quantization_config": fp8}))
    assert ops() == {"moe"}
    assert "to tune them, give --kernel vllm.block_fp8" in caplog.text
    assert ops("vllm.block_fp8") == {"scaled_gemm"}


def test_a_down_row_is_searched_at_the_up_winners_height_and_goes_with_it_to_the_edges(model):
    up = Knobs(DEFAULT, BLOCK_SIZE_M=64)
    shipped, found = up.replace(USE_TMA=True), up.replace(BLOCK_SIZE_N=128)

    def winner(device, problem):
        return found if "part" in problem.params else Knobs(paired(up, shipped))

    tuning = EngineTuning([model], Serving.parse("sglang", tokens="16,32"), ())
    keys, down, edges = tuning.phases([H100], winner)
    assert [problem.params["m"] for problem in keys.counts] == [16, 32]
    assert {problem.params["block_m"] for problem in down.counts} == {64}
    assert list(down.rivals.values()) == [[shipped]] * 2
    assert ([problem.params["m"] for problem in edges.counts], edges.searches) == ([24, 25], False)
    raced = [unpaired(config) for configs in edges.rivals.values() for config in configs]
    assert raced == [(up, found)] * 4


def test_both_sides_of_each_edge_are_raced_unless_they_are_keys(model):
    tuning = EngineTuning([model], Serving.parse("vllm", tokens="1,2,4,8,128"), ["vllm.moe"])
    _, edges = tuning.phases([H100], lambda *_: Knobs(DEFAULT))
    assert [problem.params["m"] for problem in edges.counts] == [3, 6, 7, 68, 69]


@pytest.mark.parametrize("seed", range(20))
def test_no_count_takes_a_row_from_far_beyond_where_it_stops_winning(model, seed):
    last_small = random.Random(seed).randrange(2, 512)

    def winner(device, problem):
        return Knobs(DEFAULT, BLOCK_SIZE_M=16 if problem.params["m"] <= last_small else 32)

    tuning = EngineTuning([model], Serving.parse("vllm", tokens="1,16,256,512"), ["vllm.moe"])
    phases = [[p.params["m"] for p in phase.counts] for phase in tuning.phases([H100], winner)]
    assert phases[:2] == [[1, 16, 256, 512], [8, 9, 136, 137, 384, 385]]
    keys = sorted(itertools.chain(*phases))
    assert len(keys) == len(set(keys)) <= 17
    misled = [m for m in range(1, 513) if (nearest_key(keys, m) <= last_small) != (m <= last_small)]
    assert all(abs(m / last_small - 1) <= 0.06 for m in misled)


def get_moe_configs(down_moe=False):
    """This module stands in for SGLang's loader."""
    return {1: DEFAULT | {"BLOCK_SIZE_N": 128 if down_moe else 64}}


@triton.jit
def takes_a_row(BLOCK_SIZE_M, BLOCK_SIZE_N, BLOCK_SIZE_K, GROUP_SIZE_M):
    pass


def test_sglangs_shipped_rows_are_raced_as_a_pair():
    loader = Loader(Parts(Engine.SGLANG, __name__), "get_moe_configs")

    def run(config):
        with loader.giving(*unpaired(config)) if config else contextlib.nullcontext():
            for table in (get_moe_configs(), get_moe_configs(down_moe=True)):
                takes_a_row[(1,)](**table[1] if table else DEFAULT)

    default, shipped = loader.rivals(run, 16)
    with intercepted() as calls:
        run(shipped)
    assert (default, [call.named["BLOCK_SIZE_N"] for call in calls]) == (DEFAULT, [64, 128])
