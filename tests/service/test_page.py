"""The page and the report, in headless Chromium."""

import shlex
import shutil

import httpx
import pytest

from gemmtune.tuner.kernels import shipped_hashes
from gemmtune.tuner.results import to_record, write_results
from gemmtune.tuner.values import (
    DEFAULT_TRITON,
    Config,
    Knobs,
    OpProblem,
    Problem,
    ProgramCall,
    Stage,
    Status,
    Toolchain,
)
from tests.engines.made_up import DENSE, result
from tests.servers import running
from tests.support import made_up_measurement, run_cli

from .conftest import AUTH, READ_TOKEN, TOKEN, TOKENS

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=15_000)

NASTY = "</script><img src=x onerror=alert(1)> $data"
FOREIGN = "fla.ops.gla.chunk.chunk_gla_fwd_kernel_o"
CALLABLE, ENGINES = "my:scan", "vllm.block_fp8"
ROW = Knobs(BLOCK_SIZE_M=64, BLOCK_SIZE_N=64, BLOCK_SIZE_K=128, GROUP_SIZE_M=1)
MANY = 1030
LAUNCHED = "acme.layers.norm.rms_norm_kernel"


def made_up_records():
    """All are on the a100, a10, a30 or b200, which have no shipped measurements."""

    def record(*arguments, kernel=None, **fields):
        if kernel:
            fields["toolchain"] = Toolchain(kernel, "abc", DEFAULT_TRITON)
        return made_up_measurement(*arguments, device="a100", **fields)

    yield record("384x512x512", 10, baseline_us=20)
    yield record("384x512x512", 20, config=Config(128, 128))
    # A first pass runs cooler than a final, and must not seem to have won.
    yield record("384x512x512", 9, config=Config(64, 64), stage=Stage.TIMED)
    yield record(problem=Problem.of(384, 512, 512, out_dtype="f32"), time_us=40, baseline_us=20)
    yield record("640x512x512", 30, toolchain=Toolchain("gemm", "old", DEFAULT_TRITON))
    # Another built-in kernel wins one problem, and loses one.
    repacked = Toolchain("repacked", shipped_hashes()["repacked"], DEFAULT_TRITON)
    knobs = Knobs(Config(64, 64, 32, 4, 3).to_short_json(), transpose_a=False, transpose_b=True)
    for m, time in ((1024, 300), (2048, 500)):
        problem = Problem.of(m, 512, 512, dtype="f32")
        yield made_up_measurement(problem=problem, time_us=400, device="a10", config=Config(64, 64))
        yield made_up_measurement(
            problem=problem, time_us=time, device="a10", config=knobs, toolchain=repacked
        )
    yield record(kernel=NASTY, warnings=(NASTY,))
    yield from (record(f"{m}x64x64", kernel="my:kernel") for m in range(1, MANY + 1))
    for chunk, times in ((64, (30, 20, None)), (128, (None,))):
        for warps, time in zip((2, 4, 8), times, strict=False):
            yield record(
                kernel=FOREIGN,
                problem=OpProblem("autotune", {"BT": chunk, "scale": 1.0, "q": "bf16"}),
                config=Knobs(BK=64, num_warps=warps),
                time_us=time,
                status=Status.OK if time else Status.WRONG_RESULT,
                detail="" if time else "12 values differ",
                call=ProgramCall("d", (), seconds=8.0 if time else 0),
            )
    for m, baseline in ((1, 20), (2, 5)):
        fields = {"problem": OpProblem("scan", {"m": m}), "config": Knobs(CHUNK=64)}
        yield record(kernel=CALLABLE, baseline_us=baseline, **fields)
    yield result(ENGINES, DENSE, 1, ROW, 10, device="b200", baseline_us=20)
    yield from launch_records()


def launch_records(device="a30"):
    """Options win one launch of a kernel with no autotuner, and the launch as written another."""
    for width, line, share, options, time in (
        (4096, 41, 0.3, Knobs(num_warps=8, maxnreg=128), 10),
        (128, 77, 0.1, Knobs(), 15),
    ):
        for knobs, time_us in {Knobs(): 15, options: time}.items():
            yield made_up_measurement(
                problem=OpProblem("autotune", {"N": width}),
                device=device,
                toolchain=Toolchain(LAUNCHED, "abc", DEFAULT_TRITON),
                config=knobs,
                time_us=time_us,
                baseline_us=15,
                tags=("launch",),
                warnings=() if options else ("not checked: its inputs were all zeros",),
                call=ProgramCall("d", (), (), 2.5, f"acme/layers/norm.py:{line}", share),
            )


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "results.jsonl"
    write_results(path, made_up_records())
    return path


@pytest.fixture(scope="module")
def served(results):
    db = results.with_name("store.db")
    with running("gemmtune", "serve", results, "--db", db, **TOKENS) as server:
        yield f"{server.url}/"


@pytest.fixture(scope="module")
def report(results):
    assert run_cli("report", results, cwd=results.parent).returncode == 0
    return results.with_name("report.html").as_uri()


@pytest.fixture(params=["served", "report"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture
def visitor(browser):
    """A tab that was given no token."""
    tab, errors, requests = browser.new_page(), [], []
    tab.on("pageerror", lambda error: errors.append(error))
    tab.on("request", lambda request: requests.append(request.url))
    yield tab
    tab.close()
    assert errors == []
    assert all(url.startswith(("http://127.0.0.1:", "file:")) for url in requests)


@pytest.fixture
def page(visitor):
    visitor.add_init_script(f"sessionStorage.setItem('gemmtune token', '{READ_TOKEN}')")
    return visitor


def test_a_private_service_shows_what_ships_until_it_is_given_the_read_token(visitor, served):
    visitor.goto(served)
    expect(visitor.locator("#answer")).to_contain_text("Measured on h100")
    expect(visitor.locator("#summary")).to_contain_text("the vendor library's speed")
    for token, note in (("wr\u014dng", "Give its read token"), (READ_TOKEN, "That token is wrong")):
        expect(visitor.locator("#access")).to_contain_text(note)
        visitor.fill("#token", token)
        visitor.keyboard.press("Enter")
    expect(visitor.locator("#kernels")).to_contain_text(LAUNCHED)
    expect(visitor.locator("#access")).to_be_hidden()
    assert READ_TOKEN not in visitor.url


def test_the_address_holds_the_question(page, served):
    page.goto(f"{served}#device=h100")
    answer = page.locator("#answer")
    expect(answer).to_contain_text("Measured on h100")
    page.select_option("#device", "mi300x")
    expect(answer).to_contain_text("on mi300x")
    page.fill("[name=m]", "7777")
    expect(page.locator("#edited")).to_be_visible()
    expect(page.locator("#detail")).to_have_attribute("inert", "")
    page.keyboard.press("Enter")
    expect(answer).to_contain_text("7777x4096x4096 bf16 nt")
    expect(page.locator("#edited")).to_be_hidden()

    page.reload()
    expect(answer).to_contain_text("7777x4096x4096 bf16 nt")
    expect(answer).to_contain_text("on mi300x")
    page.go_back()
    expect(page.locator("[name=m]")).to_have_value("256")
    expect(page.locator("#device")).to_have_value("mi300x")
    page.go_back()
    expect(answer).to_contain_text("Measured on h100")

    page.select_option("[name=dtype]", "f8e4m3fnuz")
    page.click("#submit")
    expect(page.locator("#detail")).to_contain_text("cannot multiply")


def test_an_fp8_row_leaves_the_output_to_follow_the_type(page, served):
    page.goto(f"{served}#device=h100&kernel=gemm&search=1024x5120x1024")
    page.click("text=1024x5120x1024 f8e4m3 nt")
    expect(page.locator("#answer h2")).to_have_text("1024x5120x1024 f8e4m3 nt")
    expect(page.locator(".heat .winner")).to_have_text("★ 1.00")
    page.select_option("[name=dtype]", "f16")
    page.click("#submit")
    expect(page.locator("#answer h2")).to_have_text("1024x5120x1024 f16 nt")


def test_the_answer_and_the_heat_map_agree(page, either):
    page.goto(f"{either}#device=a100&m=384&n=512&k=512")
    expect(page.locator("#answer")).to_contain_text("64x128x64, 4 warps, 4 stages")
    expect(page.locator(".heat td")).to_have_text(["≈1.00", "★ 1.00", "", "0.50"])

    page.select_option("[name=out_dtype]", "f32")
    page.click("#submit")
    expect(page.locator("#answer")).to_contain_text("The vendor library is faster")
    expect(page.locator("#answer pre")).to_contain_text("torch.mm(a, b, out_dtype=torch.float32)")
    page.click("text=640x512x512")
    expect(page.locator("#answer .badge")).to_have_text(["measured", "stale"])


def test_the_list_is_searched_sorted_and_paged(page, either):
    page.set_viewport_size({"width": 360, "height": 2400})
    page.goto(f"{either}#device=a100&kernel=gemm")
    rows, summary = page.locator("#problems tbody tr"), page.locator("#summary")
    expect(summary).to_contain_text("3 problems · 1.000")
    expect(summary).to_contain_text("(geometric mean of 2) · the vendor wins 1 · 1 stale")
    page.click("th >> text=Speed-up")
    expect(rows).to_contain_text(["vendor wins 0.50", "2.00", "stale"])
    expect(page.locator("text=vendor wins 0.50")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.click("th >> text=Speed-up")
    expect(rows).to_contain_text(["2.00", "vendor wins 0.50", "stale"])

    page.select_option("#kernel", "my:kernel")
    expect(summary).to_have_text("1,030 problems")
    page.set_viewport_size({"width": 360, "height": 700})
    page.click("text=Next")
    expect(rows.first).to_contain_text("51x64x64")
    expect(rows.first).to_be_in_viewport()
    page.fill("#search", f"{MANY}X64 bf16")
    expect(rows).to_have_count(1)
    page.click("#problems td a")
    expect(page.locator("#answer h2")).to_contain_text(f"{MANY}x64x64")
    page.keyboard.press("Tab")
    expect(page.locator("#answer button")).to_be_focused()
    page.reload()
    expect(rows).to_contain_text([f"{MANY}x64x64"])


def test_another_projects_kernel_is_ranked_and_its_failures_are_shown(page, either):
    page.goto(f"{either}#device=a100&kernel=gemm")
    page.select_option("#kernel", FOREIGN)
    expect(page.locator("#moved")).to_contain_text("other kinds of problem")
    expect(page.locator("#answer h2")).to_have_text("autotune BT=64, q=bf16, scale=1.0")
    expect(page.locator("#answer pre")).to_contain_text("triton.Config(")
    expect(page.locator("#no-heat")).to_contain_text("name no tile")
    expect(page.locator(".ranking th").last).to_have_text("num_warps")
    cells = ["★", "20.0", "", "4", "2", "30.0", "50.0%", "2"]
    expect(page.locator(".ranking td")).to_have_text(cells)
    failure = ["wrong result", "BK=64, num_warps=8", "12 values differ"]
    expect(page.locator("#failures td")).to_have_text(failure)
    expect(page.locator("#problems .badge")).to_have_text(["no config works", "1 wrong config"])
    page.click("#problems >> text=BT=128")
    expect(page.locator("#answer .badge")).to_have_text("no config works")


def test_text_stays_text(page, either):
    page.goto(either)
    page.locator("#kernels a", has_text=NASTY).click()
    expect(page.locator("#answer .notice").last).to_have_text(NASTY)
    expect(page.locator("img")).to_have_count(0)


@pytest.mark.parametrize("over_plain_http", [False, True])
def test_the_snippet_is_copied(page, served, over_plain_http):
    if over_plain_http:  # 127.0.0.1 counts as secure, and any other host would not
        page.add_init_script("delete Navigator.prototype.clipboard")
    page.goto(f"{served}#m={300 + over_plain_http}&n=64&k=64&out_dtype=f32")
    page.click("#answer >> text=Copy")
    expect(page.locator("#answer .code button")).to_have_text("Copied")
    shown = page.text_content("#answer pre")
    page.click("nav >> text=Explain")
    expect(page.locator("#explanation .badge")).to_have_text("legal")
    page.fill("[name=config]", "")
    page.keyboard.press("Control+V")
    assert page.input_value("[name=config]").strip() == shown.strip()


def test_it_says_why_a_config_is_illegal(page, served):
    page.goto(f"{served}#view=explain&device=h100&kernel=gemm")
    explanation = page.locator("#explanation")
    expect(explanation).to_contain_text("where the winner takes")
    page.fill("[name=config]", "block_m=256,block_n=256,block_k=128,num_stages=4")
    page.click("#submit")
    expect(explanation).to_contain_text("over the limit of 232,448 [shared-memory]")
    page.fill("[name=config]", "blok_m=3")
    page.click("#submit")
    expect(explanation).to_contain_text("unknown config field")

    page.goto(f"{served}#device=a100&kernel={FOREIGN}")
    page.click("#failures a")
    expect(explanation).to_contain_text("wrong result 12 values differ")
    page.fill("[name=config]", "BK=64, num_warps=16")
    page.click("#submit")
    expect(explanation).to_contain_text("only a measurement can tell")


def test_a_question_becomes_a_miss_only_on_request(page, served):
    page.goto(f"{served}#device=l40s&m=77&n=512&k=512&dtype=f16&out_dtype=f32")
    expect(page.locator("#answer .badge")).to_have_text("predicted")
    page.get_by_text("Ask for it to be tuned").evaluate("b => (b.click(), b.click())")
    page.click("#answer >> text=misses")
    miss = ["1", "77x512x512 f16->f32 nt", "l40s", "gemm"]
    expect(page.locator("#misses tr", has_text="l40s").locator("td")).to_contain_text(miss)
    page.click("#misses >> text=77x512x512")
    expect(page.locator("#answer h2")).to_have_text(miss[1])

    asked = {"device": "a100", "kernel": FOREIGN, "kernel_hash": "abc", "triton": "3.6.0"}
    problem = {"op": "autotune", "params": {"BT": 16, "scale": 1.0}}
    httpx.post(f"{served}v1/records", json=asked | {"problem": problem}).raise_for_status()
    page.click("nav >> text=Misses")
    expect(page.locator("#misses tr", has_text=FOREIGN)).to_contain_text("BT=16, scale=1.0")
    expect(page.locator("#misses pre")).to_contain_text(["gemmtune run --server"])


@pytest.mark.parametrize("route", ["problems", "detail", "device-names"])
def test_trouble_is_said_plainly_and_can_be_retried(page, served, route):
    troubles = {
        "(HTTP 503): the disk is full": lambda call: call.fulfill(
            status=503, json={"detail": "the disk is full"}
        ),
        "sent HTTP 502 instead": lambda call: call.fulfill(status=502, body="<h1>Bad gateway"),
        "cannot be reached": lambda call: call.abort(),
    }
    for index, (message, trouble) in enumerate(troubles.items()):
        page.route(f"**/v1/{route}?*", trouble)
        page.click("text=Try again") if index else page.goto(f"{served}#device=h100")
        expect(page.get_by_role("alert")).to_contain_text(message)
    page.unroute_all()
    page.click("text=Try again")
    expect(page.locator("#summary")).to_contain_text("problems")
    expect(page.locator("#answer")).to_contain_text("Measured on h100")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_uploads_are_listed_and_a_snapshot_keeps_what_was_retracted(page, served):
    record = to_record(made_up_measurement("96x512x512", device="l4"))
    with httpx.Client(base_url=served, headers=AUTH, timeout=60) as http:
        sent = http.post("v1/measurements", params={"origin": NASTY}, json=[record]).json()
        http.post("v1/snapshots", json={"name": "before"}).raise_for_status()
        http.put("v1/channels/prod", json={"snapshot": "before"}).raise_for_status()

    page.goto(f"{served}#view=uploads")
    newest = page.locator("#uploads tbody tr").first
    expect(newest).to_contain_text(NASTY)
    newest.get_by_text("Retract").click()
    expect(page.locator("#uploads pre")).to_contain_text(sent["upload"])
    command = shlex.split(page.text_content("#uploads pre"))
    assert run_cli(*command[1:], env={"GEMMTUNE_TOKEN": TOKEN}).returncode == 0
    page.reload()
    expect(newest).to_contain_text("retracted")
    expect(page.locator("#uploads pre")).to_contain_text("gemmtune restore")

    page.goto(f"{served}#device=l4&m=96&n=512&k=512")
    expect(page.locator("#answer .badge")).to_have_text("predicted")
    expect(page.locator("#problems")).to_contain_text("Nothing was measured")
    page.select_option("[name=snapshot]", "prod")
    expect(page.locator("#answer .badge")).to_have_text("measured")
    expect(page.locator("#answer")).to_contain_text("Snapshot before.")
    expect(page.locator("#summary")).to_have_text("1 problem")


def test_auto_shows_each_problems_best_built_in_kernel(page, either):
    page.goto(f"{either}#device=a10")
    rows = page.locator("#problems tbody tr")
    page.fill("#search", "repacked")
    expect(rows).to_contain_text(["1024x512x512"])
    expect(rows).to_have_count(1)
    page.fill("#search", "")
    expect(rows.locator("td:first-child small")).to_have_text(["repacked", "gemm"])
    rows.first.locator("a").click()
    expect(page.locator("#answer")).to_contain_text("Kernel repacked on a10")
    expect(page.locator("#answer")).to_contain_text(
        "gemmtune.matmul(a, b, out_dtype=torch.float32)"
    )
    rows.last.locator("a").click()
    expect(page.locator("#answer")).to_contain_text("Kernel gemm on a10")
    expect(page.locator("#kernel")).to_have_value("auto")
    page.select_option("#kernel", "repacked")
    expect(page.locator("#answer")).to_contain_text("Kernel repacked on a10")
    expect(page.locator("#answer h2")).to_have_text("2048x512x512 f32 nt")
    page.click("text=See it.")
    expect(page.locator("#answer")).to_contain_text("Kernel gemm on a10")


def test_the_button_holds_its_label_at_every_phones_width(page, served):
    page.goto(f"{served}#device=h100&view=answer")
    for width in range(320, 660, 20):
        page.set_viewport_size({"width": width, "height": 800})
        expect(button := page.locator("#submit")).to_be_visible()
        assert button.evaluate("b => b.scrollHeight - b.clientHeight") == 0, width
        assert button.evaluate("b => b.scrollWidth - b.clientWidth") == 0, width


def test_it_opens_on_the_teams_kernels_and_says_what_to_write_where(page, either):
    page.set_viewport_size({"width": 360, "height": 800})
    page.goto(either)
    kernels, launches, rejected, unchecked = map(page.locator("#kernels tbody").nth, range(4))
    # Together, 0.3 + 0.1 of the time becomes 0.2 + 0.1.
    expect(kernels.locator("tr").first).to_contain_text("25.0 s40.0%1.33\xd7")
    expect(launches.locator("td:not(:first-child)")).to_have_text(
        [
            *("30.0%", "1.50\xd7", "acme/layers/norm.py:41", "maxnreg=128, num_warps=8"),
            *("10.0%", "1.00\xd7", "acme/layers/norm.py:77", "as written"),
        ]
    )
    expect(rejected).to_contain_text("wrong resultBK=64, num_warps=812 values differ")
    expect(unchecked).to_contain_text("its inputs were all zeros")
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    launches.locator("a").first.click()
    expect(page.locator("#answer")).to_contain_text("As written15.0 µsGain1.50\xd7")
    expect(page.locator("#answer pre")).to_contain_text(
        "norm.py:41 # rms_norm_kernel[grid](..., maxnreg=128, num_warps=8)"
    )
    expect(page.locator("#summary")).to_have_text("2 problems")
    assert "vendor" not in page.inner_text("main").lower()


@pytest.mark.parametrize(("device", "kernel"), [("a100", CALLABLE), ("b200", ENGINES)])
def test_a_default_config_is_not_called_the_vendor_library(page, either, device, kernel):
    page.goto(f"{either}#device={device}&kernel={kernel}")
    expect(page.locator("#answer")).to_contain_text("Default config20.0 µsSpeed-up2.00\xd7")
    expect(page.locator("#problems thead")).to_contain_text("Baseline µs")
    if kernel == CALLABLE:
        page.locator("#problems tr", has_text="default wins 0.50").locator("a").click()
        expect(page.locator("#answer")).to_contain_text("The default config is faster")
    assert "vendor" not in page.inner_text("main").lower()


def test_it_asks_for_a_layer_and_keeps_the_question(page, served):
    page.goto(f"{served}#device=h100&m=72&n=768&k=1024")
    answer = page.locator("#answer")
    expect(answer).to_contain_text("72x768x1024")
    page.select_option("[name=dtype]", "f8e4m3")
    page.select_option("[name=scales]", "block")
    page.select_option("[name=activation]", "silu")
    page.check("[name=gated]")
    page.click("nav >> text=Explain")
    expect(page.locator("#explanation h2")).to_contain_text("gated=true")
    page.click("nav >> text=Configs")
    expect(answer.locator("pre")).to_contain_text('activation="silu", gated=True')
    expect(answer).to_contain_text("vendor library")
    page.select_option("#device", "l40s")
    expect(answer).to_contain_text("the vendor library has no kernel for this problem")


def test_it_asks_under_xlas_rules(page, served):
    question = "device=h100&m=256&n=4096&k=4096"
    page.goto(f"{served}#{question}")
    expect(page.locator("#answer")).to_contain_text("Kernel hopper")
    for choose in (
        lambda: page.select_option("[name=xla]", index=1),
        lambda: page.goto(f"{served}#{question}&rules=xla"),
    ):
        choose()
        best = httpx.get(f"{served}v1/best?{question}&rules=xla").json()
        expect(page.locator("#answer pre")).to_have_text(best["hint"])
        expect(page.locator("[name=xla]")).to_have_value(best["xla"])


def test_a_measured_layer_opens_on_its_best_kernel_and_fills_the_form(page, served):
    page.goto(f"{served}#device=h100&search=hopper+linear")
    page.locator("#problems td a").first.click()
    expect(page.locator("#answer h2")).to_contain_text("linear")
    expect(page.locator("#answer")).to_contain_text("Kernel hopper on h100")
    expect(page.locator(".heat, #no-heat")).to_have_count(1)
    expect(page.locator("#layer")).to_be_enabled()
    expect(page.locator("#problems [aria-current]")).to_have_count(1)
