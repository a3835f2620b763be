"""Whether a server may be promoted: it has passed the gate, or a benchmark has it clearly ahead of production."""

from dataclasses import dataclass
from pathlib import Path

from llama_suffix.core import console
from llama_suffix.core.errors import Failure
from llama_suffix.core.hints import typed, with_same_setup
from llama_suffix.core.project import Project
from llama_suffix.core.settings import MAX_LAUNCHES
from llama_suffix.llama.flags import Flags
from llama_suffix.measure.document import report_of
from llama_suffix.measure.results import ArmSummary, BenchResult, saved_result
from llama_suffix.measure.runs import RESULT, Run, all_runs, unreadable_after
from llama_suffix.measure.standing import gate_standing, how_to_skip
from llama_suffix.measure.tested_servers import TestedServer, production_binary
from llama_suffix.setups import Setup, SetupChoice, resolve_setup
from llama_suffix.swap.promotions import Basis, Evidence

Served = tuple[str | None, str | None]  # the fingerprints of a binary and of its flags


@dataclass(frozen=True)
class Benchmark:
    run: Run
    result: BenchResult

    @property
    def summary(self) -> str:
        verdict = self.result.verdict
        return f"Run {self.run.name}: {' '.join(verdict.sentences) if verdict else report_of(self.result).headline}"

    def arm(self, served: Served) -> ArmSummary | None:
        return next((arm for arm in self.result.arms.values() if (arm.binary, arm.identity) == served), None)

    def is_against(self, setup: Setup) -> bool:
        """Whether production is still what it was, down to its drafter's flags."""
        production = self.result.arm_of("production")
        return production is not None and (production.binary, production.identity) == production_now(setup)

    def doubt(self, arm: ArmSummary | None, setup: Setup) -> str | None:
        """Why it is no evidence for that arm."""
        if not self.is_against(setup):
            return "it did not compare with production as it is now"
        if not arm:
            return "it did not run with these drafter flags"
        if self.result.other_devices:
            return "its servers ran on different devices"
        if not arm.over_production or arm.over_production.verdict != "faster":
            return "this server was not clearly ahead of production"
        return None if arm.sound else "this server's replies were not found sound"


@dataclass(frozen=True)
class Candidate:
    binary: TestedServer
    setup: Setup
    flags: Flags  # as they are measured
    stock_drafting: Flags | None = None  # the official build's best drafter flags; ours has the suffix drafter


def production_now(setup: Setup) -> Served:
    if not (setup.production and (binary := production_binary(setup))):
        return None, None
    return binary.fingerprint, setup.production_flags(setup.production).fingerprint()


def latest_benchmark(project: Project, setup: Setup, binary: str, flags: str | None = None) -> Benchmark | None:
    """Of that set-up, with that binary as the fork, as the official release or with the flags of that fingerprint.

    One that cannot be read, or is being continued, hides those before it.
    """
    for run in all_runs(project, "bench"):
        if not run.is_of(setup) or not (run.finished or (run.folder / RESULT).exists()):
            continue
        try:
            result = saved_result(run, BenchResult)
        except Failure:
            return None
        if _rivals(result, binary, flags):
            return None if unreadable_after(project, run) else Benchmark(run, result)
    return None


def _rivals(result: BenchResult, binary: str, flags: str | None) -> list[ArmSummary]:
    arms = [arm for arm in result.arms.values() if arm.binary == binary]
    return [arm for arm in arms if arm.role in ("fork", "official") or arm.identity == flags]


def official_candidate(project: Project, choice: SetupChoice) -> Candidate:
    """The official build of the latest benchmark on the entry's model, with the best flags that were found for it."""
    model = resolve_setup(project, choice).facts.fingerprint
    measure = f"Run `{with_same_setup('bench', from_swap=choice.from_swap)}`, which downloads and measures it."
    runs = (run for run in all_runs(project, "bench") if run.finished and run.subject.model == model)
    for result in (saved_result(run, BenchResult) for run in runs):
        if not (arm := result.arm_of("official")):
            continue
        path, name = Path(arm.server or ""), f"the official release {arm.release}" if arm.release else "stock"
        if not path.is_file() or (binary := TestedServer.at(path, "release", name)).fingerprint != arm.binary:
            raise Failure(f"{path} is gone or has changed since run {result.run} measured it.", measure)
        # The run knew the synonyms of flags from the fork's --help.
        fork = Path((result.arm_of("fork") or arm).server or "")
        reader = TestedServer.at(fork, "user", "") if fork.is_file() else binary
        setup, drafting = resolve_setup(project, choice, reader.known_flags), Flags.parse(arm.drafter_flags)
        return Candidate(binary, setup, setup.runnable(setup.flags.with_stock_drafting(drafting)), drafting)
    raise Failure("No benchmark has measured an official release on this entry's model.", measure)


def evidence_for(project: Project, candidate: Candidate, id: str, *, skip: bool) -> Evidence:
    """Raises a Failure if there is none, or if there is some against it, unless that is skipped."""
    binary, setup, is_ours = candidate.binary.fingerprint, candidate.setup, candidate.stock_drafting is None
    flags = candidate.flags.fingerprint()
    gate, bench = gate_standing(project, binary, setup), latest_benchmark(project, setup, binary, flags)
    of_official = {} if is_ours else {"candidate": candidate.binary.path}
    gate.require_no_failure("A promotion", skip=skip, from_swap=id, **of_official)
    arm = bench.arm((binary, flags)) if bench else None
    doubt = bench.doubt(arm, setup) if bench else "there is none of this server with this model and these flags"
    # The gate runs without the suffix drafter, so its pass says nothing of a fault there.
    is_garbage = bench and any(each.sound is False for each in _rivals(bench.result, binary, flags))
    basis: Basis | None = "gate" if gate.passed else None if doubt else "bench"
    if gate.blocks or is_garbage:
        basis = None
    regardless = how_to_skip()
    if bench and is_garbage and not skip:
        report = typed("report", bench.run.name)
        raise Failure(f"This server wrote garbage in run {bench.run.name}.", f"`{report}` says where. {regardless}")
    if not basis and not skip:
        raise Failure(
            "A promotion needs a gate that passed, or a benchmark in which this server is clearly ahead of production. "
            f"Gate: {gate.reason}. Benchmark: {f'in run {bench.run.name}, ' if bench else ''}{doubt}.",
            f"Run {_what_would_prove(bench, arm, setup, id, is_ours=is_ours)}. {regardless}",
        )
    if basis and bench and doubt:  # the gate's baseline may be slower than what serves now
        console.warn(f"Only the gate speaks for this server. {bench.summary}")
    return Evidence(rests_on=basis, gate=gate.reason, gate_skipped=not basis, bench=bench.summary if bench else None)


def more_launches(bench: Benchmark) -> str:
    """The command that goes on with it, or at the limit starts anew."""
    total = min(2 * bench.result.launches, MAX_LAUNCHES)
    return bench.run.command(launches=total, fresh=total == bench.result.launches)


def _what_would_prove(bench: Benchmark | None, arm: ArmSummary | None, setup: Setup, id: str, *, is_ours: bool) -> str:
    answer = arm.over_production if bench and arm and bench.is_against(setup) else None
    is_open = bench and answer and answer.verdict == "unknown"
    measure = more_launches(bench) if bench and is_open else with_same_setup("bench", from_swap=id)
    return f"`{measure}`" + f" or `{with_same_setup('gate', from_swap=id)}`" * is_ours
