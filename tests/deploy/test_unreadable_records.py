"""A record that cannot be read lets no promotion go on, and half a file never reaches llama-swap's config."""

import pytest

from llama_suffix.core.errors import Failure
from llama_suffix.deploy.promote import promote, rollback
from llama_suffix.measure.definitions import MeasureRequest
from llama_suffix.measure.gate import gate
from llama_suffix.swap.config_editor import ConfigFile
from llama_suffix.swap.reservation import reserved
from llama_suffix.swap.restoring import owed_file

from support.damage import DAMAGES, damage
from support.lab import lab_fixture  # noqa: F401

pytestmark = pytest.mark.thorough


def run_promote(lab, name="ours", skip_gate=True, dry=False):
    return promote(
        lab.project,
        MeasureRequest(from_swap="prod", candidate=lab.server(name), yes=True),
        skip_gate=skip_gate,
        dry=dry,
    )


@pytest.mark.quick
def test_a_damaged_later_gate_does_not_bring_back_a_pass(lab):
    swap = lab.swap(watches_config=True, loaded=())
    for speed in (1, 0.5):
        gate(lab.project, lab.request(lab.server("ours", speed=speed), from_swap="prod", workloads="json", yes=True))
    damage(lab.project.workspace.root / "runs" / "0002-gate" / "run.json", "cut off")
    with pytest.raises(Failure, match="later run 0002-gate"):
        run_promote(lab, skip_gate=False)
    assert swap.history == []


def test_a_promotion_that_cannot_be_read_is_named_with_a_way_on_that_works(lab):
    swap = lab.swap(watches_config=True)
    record = run_promote(lab).record
    whole, config = record.read_bytes(), swap.config.read_bytes()
    for how in DAMAGES:
        damage(record, how, whole)
        for command in (lambda: run_promote(lab, "next"), lambda: rollback(lab.project)):
            with pytest.raises(Failure, match=r"promotion\.json") as refusal:
                command()
            assert f"Move the folder {record.parent} away" in refusal.value.next_step
    assert swap.config.read_bytes() == config
    swap.config.write_bytes(record.with_name("config-before").read_bytes())
    record.parent.rename(lab.root / "away")
    assert run_promote(lab, "next", dry=True).action == "shown"


def test_a_rollback_needs_only_its_own_record_and_one_whole_copy_of_the_old_config(lab):
    swap = lab.swap(watches_config=True)
    damaged = run_promote(lab, "first").record
    first = swap.config.read_bytes()
    second = run_promote(lab, "second")
    damage(damaged, "empty")
    [backup], promoted = second.backups, swap.config.read_bytes()
    for copy in (second.record.with_name("config-before"), backup):
        damage(copy, "cut off")
    with pytest.raises(Failure, match="config-before is missing or damaged"):
        rollback(lab.project)
    assert swap.config.read_bytes() == promoted
    backup.write_bytes(first)
    rollback(lab.project)
    assert (swap.config.read_bytes(), swap.states) == (first, {"prod": "ready"})


def test_an_unreadable_list_of_what_is_owed_stops_a_promotion(lab):
    swap = lab.swap(watches_config=True)
    owed, config = owed_file(swap.url), swap.config.read_bytes()
    owed.parent.mkdir(parents=True)
    for how in set(DAMAGES) - {"missing"}:  # with no list, nothing is owed
        damage(owed, how, b'{"version": 1, "models": ["prod"]}')
        with pytest.raises(Failure, match="still has to put back") as refusal:
            run_promote(lab)
        assert (str(owed) in refusal.value.cause, "delete that file" in refusal.value.next_step) == (True, True)
    assert (swap.history, swap.config.read_bytes()) == ([], config)
    owed.unlink()
    assert run_promote(lab).action == "promoted"


@pytest.mark.parametrize("how", ["missing", "cut off"])
@pytest.mark.quick
def test_a_lost_backup_is_named_and_never_written_over_the_config(lab, capsys, how):
    swap = lab.swap(watches_config=True)
    file = ConfigFile.read(swap.config)
    file.set_fields("prod", {"ttl": 99})
    with reserved(lab.project, "", yes=True, stops_all=True) as reservation:
        [backup], _ = reservation.change_config([file])
        damage(backup, how)
    assert (swap.config.read_bytes(), swap.states) == (file.content, {"prod": "ready"})
    assert "is missing or damaged" in capsys.readouterr().err
