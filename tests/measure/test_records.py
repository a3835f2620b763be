"""What cannot be read is no pass, and a gate counts only at the pin that it ran at."""

import json
import os
from pathlib import Path

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.core.project import Project
from llama_suffix.llama.flags import Flags
from llama_suffix.llama.known_flags import flags_of
from llama_suffix.llama.server_files import binary_fingerprint
from llama_suffix.measure.bench import bench
from llama_suffix.measure.document import report_of
from llama_suffix.measure.gate import gate
from llama_suffix.measure.results import SAVED_AS, saved_result
from llama_suffix.measure.runs import all_runs, find_run, latest_markdown, note_pin
from llama_suffix.measure.standing import gate_standing
from llama_suffix.setups import SetupChoice, resolve_setup

from support.damage import DAMAGES, damage
from support.first_release import first_release, second_release_runs
from support.lab import lab_fixture  # noqa: F401

pytestmark = pytest.mark.thorough


def run_gate(lab, baseline="stock", launches=2, **script):
    stock, ours = lab.server(baseline), lab.server("ours", **script)
    result = gate(lab.project, lab.request(ours, workloads="json", max_tokens=8, launches=launches), stock)
    return find_run(lab.project, result.run)


def standing(lab):
    """The same, whether or not the set-up is known."""
    binary = binary_fingerprint(Path(lab.server("ours")))
    of_any, own = (
        gate_standing(lab.project, binary, each) for each in (None, resolve_setup(lab.project, SetupChoice()))
    )
    assert of_any == own
    return own


@pytest.mark.parametrize(
    ("gates", "file"),
    [
        ([{"baseline": "ours"}], "result.json"),
        ([{}], "result.json"),
        ([{}, {"speed": 0.5}], "result.json"),
        ([{}, {"speed": 0.5}], "run.json"),
    ],
)
def test_a_record_that_cannot_be_read_is_no_pass_and_another_gate_is_the_way_on(lab, gates, file):
    last = [run_gate(lab, **each) for each in gates][-1]
    whole = (last.folder / file).read_bytes()
    for how in DAMAGES:
        damage(last.folder / file, how, whole)
        assert (standing(lab).state, last.name in standing(lab).reason) == ("unreadable", True), how
    with pytest.raises(Failure, match=f"{file} of .*{last.name}") as refusal:
        bench(lab.project, lab.request(lab.server("ours")))
    assert "Run `invoke gate`" in refusal.value.next_step
    run_gate(lab)
    assert standing(lab).passed


@pytest.mark.quick
def test_the_verdict_is_in_fields_whatever_the_notes_say(lab):
    run = run_gate(lab, "ours")
    stored = json.loads((run.folder / "result.json").read_text())
    for changes, state in [
        ({"notes": []}, "none"),
        ({"same_binary": False}, "pass"),
        ({"verdict": "fail"}, "unreadable"),
    ]:
        (run.folder / "result.json").write_text(json.dumps(stored | changes))
        assert standing(lab).state == state


def test_an_unreadable_run_is_listed_and_keeps_an_earlier_pass_out_of_other_documents(lab, cli):
    run_gate(lab).update(series_hash="abc")
    assert "PASS" in latest_markdown(lab.project, "gate", "abc")
    damage(run_gate(lab, speed=0.5).folder / "run.json", "cut off")
    assert latest_markdown(lab.project, "gate", "abc") is None
    assert [each["state"] for each in json.loads(cli(lab.root, "runs", "--json").stdout)["runs"]] == [
        "unreadable",
        "pass",
    ]
    for name in ("2", "gate"):
        with pytest.raises(Failure, match=r"run\.json is damaged"):
            find_run(lab.project, name)


def test_a_run_that_was_continued_after_a_pass_hides_it_when_it_is_killed_or_damaged(lab):
    first = run_gate(lab, "other", noise=0.1)
    second = run_gate(lab)
    assert (first.outcome, standing(lab).passed) == ("inconclusive", True)
    assert run_gate(lab, "other", launches=4, noise=0.1).name == first.name
    os.utime(second.folder / "launches.jsonl", (1e9, 1e9))  # a file system's clock may be coarse
    damage(first.folder / "run.json", "empty")
    assert standing(lab).state == "unreadable"

    assert run_gate(lab, "other", noise=0.1).outcome == "inconclusive"
    with pytest.raises(Failure, match="exited with 139"):
        run_gate(lab, "other", launches=4, fault="crash")
    assert standing(lab).state == "unfinished"


def test_an_interrupted_gate_starts_anew_if_a_later_one_cannot_be_read(lab):
    with pytest.raises(Failure, match="exited with 139"):
        run_gate(lab, fault="crash")
    damage(run_gate(lab, "other").folder / "run.json", "empty")
    assert (run_gate(lab).name, standing(lab).passed) == ("0003-gate", True)


def test_a_run_that_has_lost_samples_is_not_continued(lab):
    run = run_gate(lab, noise=0.1)
    damage(run.folder / "samples.jsonl", "cut off")
    with pytest.raises(Failure, match="lost some of its samples") as refusal:
        run_gate(lab, launches=4)
    assert "--fresh" in refusal.value.next_step
    damage(run.folder / "launches.jsonl", "missing")
    assert run_gate(lab, launches=4).outcome == "pass"


def test_a_gate_counts_only_at_its_own_pin_and_is_not_continued_at_another(lab):
    run_gate(lab)
    lab.configure(upstream={"tag": "b11434"})
    assert standing(lab).state == "stale"
    lab.configure(upstream={"tag": "b10488"})
    assert standing(lab).passed
    run_gate(lab, noise=0.1)
    lab.configure(upstream={"tag": "b11434"})
    assert (run_gate(lab, launches=4).name, standing(lab).passed) == ("0003-gate", True)


@pytest.mark.quick
def test_the_second_releases_gates_count_as_they_did_until_the_pin_moves(lab):
    def states():
        gates = reversed(all_runs(lab.project, "gate"))
        return [gate_standing(lab.project, run.subject.binary, None).state for run in gates]

    second_release_runs(lab.root)
    assert states() == ["stale", "pass", "none", "pass"]
    note_pin(lab.project)
    assert states() == ["stale", "pass", "none", "pass"]
    lab.configure(upstream={"tag": "b11434"})
    assert states() == ["stale"] * 4


@pytest.mark.quick
def test_the_second_releases_results_open_whole_and_stay_as_they_are(lab):
    second_release_runs(lab.root)
    before = {path: path.read_bytes() for path in lab.root.glob(".work/runs/*/*")}
    results = {run.name: saved_result(run, SAVED_AS[run.kind]) for run in all_runs(lab.project)}
    assert len(results) == 6
    for result in results.values():
        stored = json.loads(Path(result.files["json"]).read_text())
        kept = set(stored) - {"version", "files"}
        assert result.model_dump(mode="json", include=kept, exclude_unset=True) == {key: stored[key] for key in kept}
    assert "different devices" in report_of(results["0005-bench"]).stamps[-1]
    assert find_run(lab.project, "5").state(lab.project) == "done without a passing gate"
    assert before == {path: path.read_bytes() for path in before}


@pytest.mark.quick
def test_the_first_releases_runs_get_their_fields_and_an_answer(tmp_path):
    project = Project.at(first_release(tmp_path))
    gated, benched = (saved_result(find_run(project, name), SAVED_AS[name]) for name in ("gate", "bench"))
    assert (gated.same_binary, find_run(project, "gate").pin) == (True, "b10488")
    best = max(cell.speedup.ratio for cell in benched.cells if cell.speedup and cell.phase == "cold")
    assert (benched.answer.over, benched.answer.speedup.ratio) == (benched.reference, best)
    assert benched.answer.of in report_of(benched).headline


@pytest.mark.quick
def test_one_servers_synonyms_do_not_reach_the_flags_of_another(lab):
    known = flags_of(Path(lab.server("ours", help="-hush, --api-key KEY")))
    flags = Flags.parse("-t 1", known=known).overridden_by(Flags.parse("-hush secret -ot x"))
    assert (flags.public(), flags.names[-1]) == ("-t 1 -ot x", "--override-tensor")
    assert Flags.parse("-ot x").names == ["-ot"]
