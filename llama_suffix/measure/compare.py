"""Two saved runs side by side."""

from llama_suffix.core.errors import Failure
from llama_suffix.measure.intervals import geometric_mean
from llama_suffix.measure.metrics import TimedWorkloads, decode_speed
from llama_suffix.measure.results import Change, Comparison
from llama_suffix.measure.runs import Launch, Phase, Run

_PHASES: tuple[Phase, ...] = ("cold", "warm")


def compare(before: Run, after: Run) -> Comparison:
    """Every arm, phase and workload that both runs have."""
    old, new = _by_arm(before), _by_arm(after)
    changes = []
    notes = ["The runs were made at different times, so any change in the machine between them counts as well."]
    for arm in (arm for arm in old if arm in new):
        theirs, ours = old[arm][0].samples, new[arm][0].samples
        if {each.reply_digest for each in theirs} != {each.reply_digest for each in ours}:
            notes.append("The runs differ in their requests or replies. Overall covers the workloads that both have.")
        if {each.temperature for each in theirs} != {each.temperature for each in ours}:
            notes.append("The runs were sampled at different temperatures, and sampled text drafts less well.")
        for phase in _PHASES:
            timed = TimedWorkloads([*old[arm], *new[arm]], phase)
            changes += [
                Change(
                    arm=arm,
                    phase=phase,
                    workload=workload,
                    before=geometric_mean(timed.values(decode_speed, old[arm], workload)),
                    after=geometric_mean(timed.values(decode_speed, new[arm], workload)),
                    **dict(timed.ratios(old[arm], new[arm], workload)),
                )
                for workload in timed.rows
            ]
    if not changes:
        arms = "; ".join(f"{run.name} has {', '.join(_by_arm(run)) or 'none'}" for run in (before, after))
        raise Failure(f"The runs share no arm with a workload in common ({arms}).", "Compare runs of one kind.")
    earlier, later = before.subject.model_dump(), after.subject.model_dump()
    notes += [f"The runs differ in their {part}." for part in earlier if earlier[part] != later[part]]
    notes += [f"The run {run.name} is not finished." for run in (before, after) if not run.finished]
    notes += [f"The run {run.name} had no passing gate." for run in (before, after) if run.outcome == "ungated"]
    return Comparison(
        run=f"{before.name} to {after.name}",
        facts=_facts(before.facts, after.facts),
        notes=list(dict.fromkeys(notes)),
        before=before.name,
        after=after.name,
        changes=changes,
    )


def _by_arm(run: Run) -> dict[str, list[Launch]]:
    arms: dict[str, list[Launch]] = {}
    for launch in run.attempts():
        if not launch.void and not launch.error:
            arms.setdefault(launch.arm, []).append(launch)
    return arms


def _facts(before: dict[str, str], after: dict[str, str]) -> dict[str, str]:
    pairs = {name: (before.get(name, "none"), after.get(name, "none")) for name in before | after}
    return {name: old if old == new else f"before: {old}; after: {new}" for name, (old, new) in pairs.items()}
