"""Table names, the nearest-key rule, `export` into an engine's folder, and the service."""

import json
import random
from dataclasses import replace
from urllib.parse import quote

import pytest
from fastapi.testclient import TestClient

from gemmtune.service.app import create_app
from gemmtune.tuner.devices import find_device
from gemmtune.tuner.errors import InputError
from gemmtune.tuner.kernels.engines import USUAL_TOKEN_COUNTS
from gemmtune.tuner.kernels.engines.kernels import paired
from gemmtune.tuner.ops.scales import Scales, Scaling
from gemmtune.tuner.results import all_standings, write_results
from gemmtune.tuner.selection.snapshots import pins_from
from gemmtune.tuner.store import Store
from gemmtune.tuner.tables import FOLDER_FORMATS
from gemmtune.tuner.tables.engines import (
    TableName,
    edges_between,
    nearest_key,
    read_table,
)
from gemmtune.tuner.tables.folders import export_folder
from gemmtune.tuner.values import DType, Knobs, Status
from gemmtune.tuner.workloads.engines import EngineWorkload, Serving
from gemmtune.tuner.workloads.engines.logs import layer_named
from tests.engines.made_up import DEEPSEEK, DENSE, KIMI, MAMBA, QWEN, result
from tests.engines.recording import row
from tests.stores import command
from tests.support import day, made_up_measurement, run_cli

H100 = find_device("h100")
CARD = "device_name=NVIDIA_H100_80GB_HBM3"
QWEN_TABLE = f"E=128,N=384,{CARD}.json"
MAMBA_TABLE = f"headdim=64,dstate=128,{CARD},cache_dtype=float32.json"
SHORT, TALL, WIDE = (
    row(16, 64, 128, 1, 4, 3),
    row(64, 128, 128, 16, 4, 3),
    row(16, 128, 128, 1, 4, 2),
)
PER_CHANNEL = replace(DEEPSEEK, scales=Scales(Scaling.CHANNEL))


def export(engine, records, folder, **options):
    found = [standings for standings in all_standings(records) if standings.winner]
    return export_folder(FOLDER_FORMATS[engine], found, folder, H100, **options)


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*.json")}


@pytest.mark.parametrize(
    ("kernel", "shape", "device", "name"),
    [
        ("vllm.moe", QWEN, "h100", QWEN_TABLE),
        ("vllm.moe", replace(QWEN, gated=False), "h100", QWEN_TABLE),
        ("vllm.moe", KIMI, "h100", f"E=384,N=256,{CARD},dtype=int4_w4a16.json"),
        ("sglang.moe", KIMI, "h100", f"E=384,N=128,{CARD},dtype=int4_w4a16.json"),
        (
            "sglang.moe",
            replace(KIMI, weight_bits=8),
            "h100",
            f"E=384,N=256,{CARD},dtype=int8_w8a16.json",
        ),
        ("vllm.state_update", MAMBA, "h100", MAMBA_TABLE),
        (
            "vllm.state_update",
            replace(MAMBA, state_dtype=DType.BF16),
            "h100",
            MAMBA_TABLE.replace("32", "16"),
        ),
        ("sglang.moe", QWEN, "a100", "E=128,N=384,device_name=NVIDIA_A100-SXM4-80GB.json"),
        (
            "vllm.moe",
            PER_CHANNEL,
            "h200",
            "E=256,N=256,device_name=NVIDIA_H200,dtype=fp8_w8a8.json",
        ),
        (
            "sglang.moe",
            PER_CHANNEL,
            "h100",
            f"E=256,N=256,{CARD},dtype=fp8_w8a8,per_channel_quant=True.json",
        ),
        (
            "sglang.moe_down",
            replace(DEEPSEEK, down_only=True),
            "h100",
            f"E=256,N=256,{CARD},dtype=fp8_w8a8,block_shape=[128, 128]_down.json",
        ),
        (
            "vllm.block_fp8",
            DENSE,
            "mi300x",
            "N=2112,K=7168,device_name=AMD_Instinct_MI300X,dtype=fp8_w8a8,block_shape=[128,128].json",
        ),
    ],
)
def test_a_problem_has_its_loaders_name_and_the_name_leads_back(kernel, shape, device, name):
    named = TableName.of(kernel, shape.problem(), find_device(device))
    assert str(named) == name
    assert TableName.parse(name, named.kernel.engine) == named
    workload = EngineWorkload(Serving(named.kernel.engine, tokens=[1], hidden=7168, top_k=8))
    workload.add(named.kernel.part, *layer_named(named, [], workload), None)
    assert TableName.of(*next(iter(workload.counts)), find_device(device)) == named


def test_only_vllms_moe_loader_takes_every_h200_for_one_card():
    nvl = "NVIDIA H200 NVL"
    assert TableName.of("vllm.moe", QWEN.problem(), nvl).card == "NVIDIA_H200"
    assert TableName.of("vllm.block_fp8", DENSE.problem(), nvl).card == "NVIDIA_H200_NVL"
    assert TableName.of("sglang.moe", QWEN.problem(), nvl).card == "NVIDIA_H200_NVL"


def test_the_edges_are_exactly_where_the_nearest_key_changes():
    draw = random.Random(0)
    for _ in range(50):
        keys = sorted(draw.sample(range(1, 200), draw.randint(1, 12)))
        changes = [m for m in range(1, 200) if nearest_key(keys, m) != nearest_key(keys, m + 1)]
        assert [edge.last_of_lower for edge in edges_between(keys)] == changes


def test_the_command_writes_a_key_for_every_measured_count_and_says_where_it_goes(tmp_path):
    counts = sorted([*USUAL_TOKEN_COUNTS, 192, 193])
    records = [made_up_measurement(), result("vllm.block_fp8", DENSE, 1, TALL)]
    for tokens in counts:
        records.append(result("vllm.moe", QWEN, tokens, SHORT, 5000))
        records.append(result("vllm.moe", QWEN, tokens, TALL, 4000 if tokens > 192 else 6000))
    write_results(tmp_path / "r.jsonl", records)
    folder = tmp_path / "new/tables"
    done = run_cli("export", tmp_path / "r.jsonl", "--format", "vllm", "--out", folder)
    assert done.returncode == 0, done.stderr
    dense = f"N=2112,K=7168,{CARD},dtype=fp8_w8a8,block_shape=[128,128].json"
    assert files_in(folder).keys() == {QWEN_TABLE, dense}
    table = read_table(folder / QWEN_TABLE)
    assert list(table.rows) == counts
    assert (table.row_for(192), table.row_for(193)) == (SHORT, TALL)
    assert f"VLLM_TUNED_CONFIG_FOLDER={folder}" in done.stdout
    assert "layers/quantization/utils/configs" in done.stdout
    assert "left out the results of gemm" in done.stderr
    assert f"{dense}: no key is near 4, 8," in done.stderr
    assert f"{QWEN_TABLE}: no key" not in done.stderr


def test_a_merge_keeps_every_key_and_names_the_one_that_was_hidden(tmp_path):
    old = json.dumps(dict(WIDE))
    (tmp_path / QWEN_TABLE).write_text(
        f'{{"triton_version": "3.1.0", "512": {old},\n"8": {{}},\n"08": {old}, "64": {old}}}'
    )
    done = export("vllm", [result("vllm.moe", QWEN, m, SHORT) for m in (1, 64)], tmp_path)
    merged = json.loads((tmp_path / QWEN_TABLE).read_text())
    assert list(merged.items()) == [
        ("triton_version", "3.6.0"),
        *[("1", SHORT), ("8", WIDE), ("64", SHORT), ("512", WIDE)],
    ]
    assert "kept its rows for 8, 512 tokens" in done.notes[0]
    assert done.notes[-1].endswith(":2: dropped the key 8, which a later one of that name hid")


@pytest.mark.parametrize("text", ["{", "[]", '{"small": {}}', '{"1": null}'])
def test_nothing_is_written_beside_a_table_that_cannot_be_merged(tmp_path, text):
    (tmp_path / QWEN_TABLE).write_text(text)
    records = [result("vllm.block_fp8", DENSE, 1, TALL), result("vllm.moe", QWEN, 1, SHORT)]
    with pytest.raises(InputError, match="nothing was written"):
        export("vllm", records, tmp_path)
    assert files_in(tmp_path) == {QWEN_TABLE: text}


def test_two_models_that_claim_one_file_are_not_mixed(tmp_path):
    other = replace(QWEN, hidden=4096)
    records = [result("vllm.moe", QWEN, m, SHORT) for m in (1, 2)]
    done = export(
        "vllm", [*records, result("vllm.moe", other, 4, TALL, measured_at=day(2))], tmp_path
    )
    assert read_table(tmp_path / QWEN_TABLE).rows == {1: SHORT, 2: SHORT}
    assert "has the rows for hidden=2048, and none for hidden=4096" in done.notes[0]


def test_a_row_that_was_wrong_at_one_count_is_exported_at_none(tmp_path):
    records = [
        result("vllm.moe", QWEN, 1, SHORT, 4000),
        result("vllm.moe", QWEN, 1, WIDE, 5000),
        result("vllm.moe", QWEN, 2, SHORT, status=Status.WRONG_RESULT),
    ]
    export("vllm", records, tmp_path)
    assert read_table(tmp_path / QWEN_TABLE).rows == {1: WIDE}


def with_down_rows(engine):
    up, down = f"{engine}.moe", f"{engine}.moe_down"
    return [
        *(result(up, DEEPSEEK, tokens, SHORT) for tokens in (1, 16)),
        result(up, DEEPSEEK, 256, TALL),
        result(down, DEEPSEEK, 1, TALL.replace(USE_TMA=True), 1000),
        result(down, DEEPSEEK, 1, WIDE.replace(USE_TMA=True), 2000),
        result(down, DEEPSEEK, 256, WIDE.replace(USE_TMA=True)),
    ]


def test_a_down_row_has_the_up_rows_height_at_every_count(tmp_path):
    done = export("sglang", with_down_rows("sglang"), tmp_path)
    stem = f"configs/triton_3_6_0/E=256,N=256,{CARD},dtype=fp8_w8a8,block_shape=[128, 128]"
    assert files_in(tmp_path).keys() == {f"{stem}.json", f"{stem}_down.json"}
    assert read_table(tmp_path / f"{stem}_down.json").rows == {
        1: WIDE.replace(USE_TMA=True),
        16: SHORT.replace(USE_TMA=False),
        256: TALL.replace(USE_TMA=False),
    }
    assert any("BLOCK_SIZE_M at 256 tokens" in note for note in done.notes)
    assert "moe_runner/triton_utils" in done.directions[0]
    assert "SGLANG_MOE_CONFIG_DIR" in done.directions[1]

    export("sglang", [result("sglang.moe", DEEPSEEK, 1, TALL)], tmp_path)
    assert read_table(tmp_path / f"{stem}_down.json").rows[1] == TALL.replace(USE_TMA=False)


def test_a_pair_that_won_is_written_as_a_row_of_each_table(tmp_path):
    down = WIDE.replace(USE_TMA=True)
    records = [result("sglang.moe", QWEN, 1, Knobs(paired(SHORT, down)))]
    export("sglang", [*records, result("sglang.moe", QWEN, 64, TALL)], tmp_path)
    up = tmp_path / "configs/triton_3_6_0" / QWEN_TABLE
    assert read_table(up).rows == {1: SHORT, 64: TALL}
    rows = read_table(up.with_name(f"{up.stem}_down.json")).rows
    assert rows == {1: down, 64: TALL.replace(USE_TMA=False)}


def test_a_down_table_that_sglang_ships_is_not_left_to_run_beside_our_rows(tmp_path):
    layer = replace(DEEPSEEK, experts=257, top_k=9, shared_experts=1)
    export("sglang", [result("sglang.moe", layer, 1, SHORT)], tmp_path, device_name="NVIDIA H20")
    (down,) = tmp_path.rglob("*_down.json")
    assert read_table(down).name.is_shipped
    assert read_table(down).rows == {1: SHORT.replace(USE_TMA=False)}


def test_the_directions_spare_lora_and_say_whether_each_table_is_read(tmp_path):
    mamba = Knobs(BLOCK_SIZE_M=8, num_warps=2)
    records = [result("vllm.moe", QWEN, 1, SHORT), result("vllm.state_update", MAMBA, 4, mamba)]
    records.append(result("vllm.moe", replace(DEEPSEEK, scales=Scales(Scaling.TENSOR)), 1, SHORT))
    first, *others = export("vllm", records, tmp_path).directions
    assert first.startswith("Copy ")
    (variable,) = (line for line in others if "VLLM_TUNED_CONFIG_FOLDER" in line)
    assert "only without LoRA" in variable
    told = dict(line.split(": ", 1) for line in others if ": " in line)
    assert "runs FlashInfer by default, and does not read" in told["E=128,N=384"]
    assert "--moe-backend triton makes it" in told["E=128,N=384"]
    assert "Triton or FlashInfer or CUTLASS by default, depending on" in told["E=256,N=256"]
    assert told["headdim=64,dstate=128"].endswith("and reads this table. It ships its own")
    assert read_table(tmp_path / MAMBA_TABLE).rows == {4 * MAMBA.heads: mamba}


def test_a_cards_name_cannot_lead_out_of_the_folder(tmp_path):
    records = [result("sglang.moe", QWEN, 1, SHORT)]
    with pytest.raises(InputError, match="cannot be part of a table's name"):
        export("sglang", records, tmp_path / "out", device_name="x/../../y")
    with pytest.raises(InputError, match=r"no working row of vllm\.moe"):
        export("vllm", records, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_service_serves_the_files_that_export_writes(tmp_path, engine):
    records = [*with_down_rows(engine), result(f"{engine}.block_fp8", DENSE, 1, TALL)]
    records.append(result("vllm.state_update", MAMBA, 1, Knobs(BLOCK_SIZE_M=8, num_warps=2)))
    records.append(result("sglang.moe", QWEN, 1, Knobs(paired(SHORT, WIDE))))
    export(engine, records, tmp_path / "out")
    with Store(tmp_path / "store.db") as store:
        upload, _ = store.receive(records, "test")
        store.save_snapshot("v1", pins_from)
    auth = {"Authorization": "Bearer token"}
    with TestClient(create_app(tmp_path / "store.db", "token"), headers=auth) as http:
        listed = http.get(f"/v1/tables/{engine}", params={"device": "h100"}).json()
        served = {
            listed["paths"][name]: http.get(f"/v1/tables/{engine}/{quote(name)}").text
            for name in listed["tables"]
        }
        assert len(served) == {"vllm": 4, "sglang": 5}[engine]
        assert served == files_in(tmp_path / "out")
        assert http.get(f"/v1/tables/{engine}", params={"device": "b200"}).json()["tables"] == []
        asked = {"path": f"E=8,N=8,{CARD}.json", "text": '{"1": {"kpack": 1}}'}
        assert "wrong-vendor" in http.post("/v1/lint", json=asked).text
        for absent in (f"{engine}/E=8,N=8,{CARD}.json", f"{engine}/store.db", "tgi?device=h100"):
            assert http.get(f"/v1/tables/{absent}").status_code == 404
        http.delete(f"/v1/uploads/{upload}")
        assert http.get(f"/v1/tables/{engine}?device=h100").json()["tables"] == []
        for name, path in listed["paths"].items():
            assert http.get(f"/v1/tables/{engine}/{quote(name)}?snapshot=v1").text == served[path]
    pinned = ["--db", tmp_path / "store.db", "--snapshot", "v1", "--out", tmp_path / "pinned"]
    command("export", "--format", engine, *pinned)
    assert files_in(tmp_path / "pinned") == served
