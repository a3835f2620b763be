import json
import math
import random
from types import SimpleNamespace

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.deploy.alias import alias
from llama_suffix.llama.client import Client
from llama_suffix.llama.flags import Flags
from llama_suffix.llama.known_flags import synonyms_in
from llama_suffix.llama.server_files import binary_fingerprint
from llama_suffix.measure import runs
from llama_suffix.measure.bench import bench
from llama_suffix.measure.document import report_of
from llama_suffix.measure.gate import gate
from llama_suffix.measure.intervals import Answer, Contrast
from llama_suffix.measure.standing import gate_standing
from llama_suffix.measure.tune import tune
from llama_suffix.setups import SetupChoice

from support.lab import lab_fixture  # noqa: F401
from support.sycl_log import sycl_log

pytestmark = pytest.mark.thorough

ON_A_CARD = sycl_log("level_zero:gpu").splitlines()


def run_bench(lab, arms=(), script=None, skip_gate=True, **options):
    ours = lab.server("ours", **{"factors": {"suffix,": 1.2}} | (script or {}))
    return bench(lab.project, lab.request(ours, **{"launches": 2, "yes": True} | options), arms, skip_gate=skip_gate)


def temperatures(lab, result):
    return [each.temperature for each in runs.find_run(lab.project, result.run).attempts()[0].samples]


def test_bench_samples_with_seeds_that_pair_the_arms_and_differ_when_warm(lab):
    result = run_bench(lab, ["mtp", "suffix+mtp"], flags="--temp 0.7", launches=3)
    assert result.facts["Sampling"] == "temperature 0.7, with the same seeds in every arm"
    for cell in (cell for cell in result.cells if cell.speedup):
        assert max(cell.decode_tps_by_launch) > 1.03 * min(cell.decode_tps_by_launch)
        assert 1.18 < cell.speedup.low < cell.speedup.high < 1.22


@pytest.mark.quick
def test_the_gate_stays_greedy(lab):
    result = gate(lab.project, lab.request(lab.server("ours"), flags="--temp 0.7"), lab.server("stock"))
    assert set(temperatures(lab, result)) == {0}


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ("{}", [0.3, 0.9]),
        ("{stripParams: 'top_k, temperature'}", [0.9, 0.9]),
        ("{setParams: {temperature: 0.5}}", [0.5, 0.5]),
    ],
)
def test_a_logs_temperature_counts_as_it_would_in_service(lab, filters, expected):
    lab.swap(flags="-c 4096 --temp 0.9", entries={"prod": f"filters: {filters}"})
    lines = [{"messages": [{"role": "user", "content": str(extra)}], **extra} for extra in ({"temperature": 0.3}, {})]
    (lab.root / "log.jsonl").write_text("\n".join(map(json.dumps, lines)))
    result = run_bench(lab, ["mtp"], workloads=None, conversations=(lab.root / "log.jsonl",), from_swap="prod")
    assert temperatures(lab, result)[:2] == expected


def test_production_is_the_reference_with_its_own_binary_and_draft_model(lab):
    (lab.root / "service").mkdir()
    draft = lab.model("service/draft.gguf", mtp=False)
    lab.swap(lab.server("stock", speed=0.8), flags=f"-c 4096 -md {draft.name} --spec-type draft-simple")
    result = run_bench(lab, ["none", "mtp", "ngram-mod", "suffix"], from_swap="prod", flags="-t 3 --temp 0.6")

    assert list(result.arms) == ["production", "none", "draft", "ngram-mod+draft", "suffix+draft"]
    assert (result.reference, result.answer.of) == ("production", "suffix+draft")
    assert report_of(result).headline.startswith("On new text, suffix+draft is 50% faster (")
    measured = [call for call in lab.calls() if "-lv" in call["argv"]]
    flags = {(call["name"], *Flags.parse(call["argv"]).drafters): Flags.parse(call["argv"]) for call in measured}
    stock, ours = flags["stock", "draft-simple"], flags["ours", "suffix", "draft-simple"]
    assert [stock.values(name) for name in ("--spec-draft-model", "--threads", "--temp")] == [[draft.name], [], ["0.6"]]
    assert ours.values("--spec-draft-model") == [draft.name]
    entry = alias(lab.project, SetupChoice(from_swap="prod", candidate=lab.server("ours")), add=False).entry
    assert "--spec-type suffix,draft-simple" in entry


def test_what_alias_would_serve_is_measured_where_production_has_no_drafter(lab):
    lab.swap()
    result = run_bench(lab, from_swap="prod")
    assert (result.answer.of, list(result.arms["fork"].drafters)) == ("fork", ["suffix", "draft-mtp"])


@pytest.mark.parametrize(("mtp", "arm"), [(True, "suffix+mtp"), (False, "suffix")])
def test_the_arm_suffix_is_known_with_and_without_mtp(lab, mtp, arm):
    assert list(run_bench(lab, ["none", "suffix"], model=lab.model("m.gguf", mtp=mtp)).arms) == ["none", arm]


def test_tune_finds_the_best_stock_flags_and_bench_holds_the_fork_to_them(lab):
    script = {
        "factors": {"draft-mtp": 1.5, "draft-n-max 4": 1.05, "p-min 0.5": 1.05, "n-match 16": 1.1, "suffix,": 1.3}
    }
    with pytest.raises(Failure, match=r"best stock flags .* are not known"):
        run_bench(lab, ["tuned-stock"])
    (lab.root / "tune.toml").write_text("[stock]\nn_max = [3, 4]\np_min = [0, 0.5]\n")
    request = lab.request(lab.server("ours", **script), workloads="json", launches=2, definition="tune.toml")
    found = Flags.parse(tune(lab.project, request, ["stock"]).stock_flags)
    values = [found.values(f"--spec-{name}") for name in ("draft-n-max", "draft-p-min", "ngram-mod-n-match")]
    assert (values, found.drafters) == ([["4"], ["0.5"], ["16"]], ["ngram-mod", "draft-mtp"])

    result = run_bench(lab, script=script)
    assert result.answer.speedup.ratio == pytest.approx(1.3, rel=0.01)
    assert result.over_tuned_stock.speedup.ratio == pytest.approx(1.3 / 1.05 / 1.05 / 1.1, rel=0.01)
    assert "than tuned-stock" in report_of(result).lines[0]


def test_a_report_opens_with_no_answer_and_the_run_goes_on_until_it_has_one(lab, cli):
    script = {"noise": 0.05, "factors": {"suffix,": 1.15}}
    first = run_bench(lab, ["mtp", "suffix+mtp"], script)
    opening = cli(lab.root, "report", "bench").stdout.splitlines()[0]
    assert opening.startswith("There is no answer yet")
    assert f"about {first.answer.more} more launches of each arm" in opening
    later = run_bench(lab, ["mtp", "suffix+mtp"], script, launches=8)
    assert (later.run, later.answer.verdict, len(lab.calls())) == (first.run, "faster", 16)


def test_the_launches_that_are_asked_for_give_an_answer_about_half_the_time_or_more():
    chance, answered = random.Random(1), []
    for _ in range(300):
        stock, ours = ([gain * math.exp(chance.gauss(0, 0.06)) for _ in range(400)] for gain in (1, 1.05))
        first = Answer.from_contrast("a", "b", Contrast.of(stock[:4], ours[:4]), 4)
        if first.more:
            total = 4 + first.more
            answered.append(
                Answer.from_contrast("a", "b", Contrast.of(stock[:total], ours[:total]), total).more is None
            )
    assert 0.5 < sum(answered) / len(answered) < 0.95


def test_one_rule_says_whether_the_gate_is_passed(lab, capsys):
    ours, other = lab.server("ours"), lab.model("other.gguf")
    lab.swap(flags="-c 4096")

    def judged():
        printed = SetupChoice(from_swap="prod", candidate=ours)
        capsys.readouterr()
        alias(lab.project, printed, add=False)
        warning = " ".join(capsys.readouterr().err.split())
        try:
            said = run_bench(lab, ["mtp"], skip_gate=False, from_swap="prod", workloads="json").gate
        except Failure as refusal:
            said = refusal.cause.partition("Gate: ")[2]
        assert "gate" not in warning if said.startswith("pass") else said in warning
        return said

    def run_gate(baseline, margin=None, speed=1, **options):
        request = lab.request(lab.server("ours", speed=speed), from_swap="prod", yes=True, **options)
        return gate(lab.project, request, baseline, margin).verdict

    assert run_gate(ours) == "pass"
    assert "does not count, since the baseline was this binary" in judged()
    (lab.root / "loose.toml").write_text("detail_margin = 0.49\n")
    assert run_gate(None, 0.49, speed=0.7, definition="loose.toml") == "pass"
    assert "with a margin of 49% does not count" in judged()
    assert run_gate(None, speed=0.7) == "fail"
    assert run_gate(None, model=other) == "pass"
    assert "fail in run 0005-gate, on mtp.gguf against the binary of the llama-swap entry" in judged()
    assert gate_standing(lab.project, binary_fingerprint(lab.root / ours), None).state == "fail"
    assert run_gate(None) == run_gate(ours) == "pass"
    assert judged().startswith("pass")


@pytest.mark.quick
def test_a_run_does_not_go_on_after_a_fall_back_to_the_cpu(lab):
    with pytest.raises(Failure, match="exited with 139"):
        run_bench(lab, ["mtp"], {"log": ON_A_CARD, "fault": "crash", "at_launch": 2})
    with pytest.raises(Failure, match=r"now runs on cpu, but earlier launches of this run used .*level_zero"):
        run_bench(lab, ["mtp"])
    assert run_bench(lab, ["mtp"], {"log": ON_A_CARD}).run == "0001-bench"


def test_the_shells_variables_for_the_cards_count(lab, monkeypatch):
    gate(lab.project, lab.request(lab.server("ours")), lab.server("stock"))
    monkeypatch.setenv("ONEAPI_ROOT", "anywhere")
    assert run_bench(lab, ["mtp"]).gate.startswith("pass")
    monkeypatch.setenv("GGML_SYCL_DISABLE_OPT", "1")
    assert "this run has `GGML_SYCL_DISABLE_OPT=1" in run_bench(lab, ["mtp"]).gate


def test_synonyms_come_from_the_servers_help(lab):
    lab.configure(measure={"flags": "-ot old=CPU"})
    gate(lab.project, lab.request(lab.server("ours"), flags="-ot a=CPU"), lab.server("stock"))
    assert run_bench(lab, ["mtp"], flags="--override-tensor a=CPU -devd none").gate.startswith("pass")
    assert "old=CPU" not in lab.calls()[-1]["argv"]
    assert synonyms_in("-kvo,  --kv-offload, -nkvo, --no-kv-offload\n--mmap, --no-mmap   whether -a, -b") == [
        ["-kvo", "--kv-offload"],
        ["-nkvo", "--no-kv-offload"],
    ]


def bench_suffix(lab, from_swap="prod", script=None, **options):
    request = lab.request(lab.server("ours", **script or {}), from_swap=from_swap, launches=2, yes=True, **options)
    return bench(lab.project, request, ["suffix"], skip_gate=True)


def test_a_production_that_runs_on_other_devices_is_pointed_out(lab):
    lab.swap()
    result = bench_suffix(lab, script={"log": ON_A_CARD})
    assert "different devices" in report_of(result).stamps[-1]


def test_a_flag_that_production_lacks_is_shown_with_the_arms_that_have_it(lab):
    lab.swap()
    result = bench_suffix(lab, flags="-ub 128")
    assert (result.facts["Flags"], "-ub 128" in result.arms["suffix+mtp"].flags) == ("-c 4096", True)


def test_the_entrys_settings_for_the_name_hold_and_its_live_comparison_does_not(lab):
    filters = "filters: {setParams: {temperature: 0.2}, setParamsByID: {'${MODEL_ID}:hot': {temperature: 1.5}}}"
    lab.swap(entries={"prod": f"{filters}\nenv: [LLAMA_ARG_SPEC_SUFFIX_COMPARE=0.5]"})
    assert "temperature 0.2," in bench_suffix(lab).facts["Sampling"]
    assert "temperature 1.5," in bench_suffix(lab, "prod:hot").facts["Sampling"]
    assert [call["env"] for call in lab.calls() if "LLAMA_ARG_SPEC_SUFFIX_COMPARE" in call["env"]] == []


def test_a_build_that_does_not_run_the_draft_model_fails_the_gate(lab):
    flags = f"-md {lab.model('draft.gguf', mtp=False).name} --spec-type draft-simple"
    result = gate(lab.project, lab.request(lab.server("ours", lacks="draft-simple"), flags=flags), lab.server("stock"))
    assert (result.verdict, result.mode) == ("fail", "draft-simple")


def test_a_sampled_reply_that_is_no_text_neither_ends_the_run_nor_counts_in_its_time(lab, monkeypatch):
    requests, complete = [], Client.complete
    monkeypatch.setattr(Client, "complete", lambda *given, **named: requests.append(1) or complete(*given, **named))
    monkeypatch.setattr("llama_suffix.measure.passes.time", SimpleNamespace(perf_counter=requests.__len__))
    result = bench_suffix(lab, None, {"refuses_even_seeds": True}, flags="--temp 0.7")
    assert "asked for again with another seed" in " ".join(result.notes)
    launches = runs.find_run(lab.project, result.run).attempts()
    assert {sample.wall_ms for launch in launches for sample in launch.samples} == {1000}


def test_the_arm_without_a_drafter_gets_no_draft_model_from_a_hub(lab):
    run_bench(lab, ["none", "draft"], flags="-hfd org/small --spec-type draft-simple")
    started = {("draft-simple" in call["argv"], "org/small" in call["argv"]) for call in lab.calls()}
    assert started == {(False, False), (True, True)}


def test_tune_takes_a_production_whose_log_does_not_name_its_drafter(lab):
    lab.swap(lab.server("stock", lacks="draft-mtp"), flags="-c 4096 --spec-type draft-mtp")
    request = lab.request(lab.server("ours", speed=1.2), from_swap="prod", workloads="json", launches=2, yes=True)
    assert "faster" in report_of(tune(lab.project, request, ["-t=3"])).headline


def test_an_undecided_gate_of_a_binary_against_itself_hides_no_pass(lab):
    ours = lab.server("ours")
    gate(lab.project, lab.request(ours), lab.server("stock"))
    assert gate(lab.project, lab.request(lab.server("ours", noise=0.1), launches=4), ours).verdict == "inconclusive"
    assert gate_standing(lab.project, binary_fingerprint(lab.root / ours), None).run == "0001-gate"
