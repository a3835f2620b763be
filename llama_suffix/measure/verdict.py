"""The weekly answer: how production, the official release and the fork compare, and what to run next."""

from collections.abc import Mapping

from llama_suffix.core.hints import again, typed, weekly_line, with_same_setup
from llama_suffix.core.settings import MAX_LAUNCHES
from llama_suffix.measure.document import OTHER_DEVICES
from llama_suffix.measure.intervals import Answer
from llama_suffix.measure.metrics import Launches, TimedWorkloads, prompt_speed
from llama_suffix.measure.official import Official
from llama_suffix.measure.results import BenchResult, Role, Verdict
from llama_suffix.measure.runner import Runner
from llama_suffix.measure.runs import OVERALL
from llama_suffix.measure.tested_servers import PRODUCTION
from llama_suffix.setups import as_served, resolve_setup

_NOT_OWN = "That is not your own traffic: save some with the command captures, or set measure.conversations."
_MOST_GROWTH = 4  # an estimate from few launches can ask for far more than are needed


def verdict_on(result: BenchResult, runner: Runner, done: Mapping[str, Launches], official: Official) -> Verdict:
    timed = TimedWorkloads([launch for launches in done.values() for launch in launches])
    name_of = {arm.role: name for name, arm in result.arms.items()}
    called: dict[Role, str] = {"official": _title(official), "fork": "the fork"}
    gains = {role: arm.over_production for role in called if (arm := result.arm_of(role)) and arm.over_production}
    duel, serving = None, result.arms[PRODUCTION]
    if len(gains) == 2:
        contrast = timed.contrast(done[name_of["official"]], done[name_of["fork"]])
        duel = Answer.from_contrast(name_of["fork"], name_of["official"], contrast, result.launches)
    sentences, sound = [_traffic(result, runner, done[PRODUCTION])], dict[Role, Answer]()
    for role, gain in gains.items():
        arm, subject = result.arms[name_of[role]], called[role][0].upper() + called[role][1:]
        best = f" with its best flags ({' '.join(arm.drafter_flags)})" * (role == "official")
        and_stock = f", and {duel.comparison} {called['official']}" if duel and role == "fork" else ""
        sentences.append(f"{subject}{best} is {gain.comparison} production{and_stock}.")
        reading = timed.contrast(done[PRODUCTION], done[name_of[role]], metric=prompt_speed)
        if (prompts := Answer.from_contrast(role, PRODUCTION, reading, result.launches)).verdict == "slower":
            sentences.append(f"At reading prompts, it is {prompts.comparison} production.")
        if (arm.binary, arm.identity) == (serving.binary, serving.identity):
            sentences.append("Production is that very server, with the same flags.")
        elif arm.sound:
            sound[role] = gain
        else:
            why = "writes garbage" if arm.sound is False else "could not have its replies checked"
            sentences.append(f"It {why}, so it is ruled out.")
    sentences += filter(None, [official.remark])
    if official.newest and (pin := runner.binary.pin or runner.project.pin.name) != official.newest:
        sentences.append(f"The fork is built on {pin}, and not on the newest release, {official.newest}.")

    winner, more = (None, 0) if result.other_devices else _winner(sound, duel)
    if winner == "production":
        conclusion = "Keep production as it is, since nothing that can be served is faster."
        advice = f"When llama.cpp has moved on, run `{weekly_line()}`."
    elif winner:
        conclusion = "The fork wins." if winner == "fork" else "Stock wins, so you do not need the fork for now."
        advice = f"Run {_promoting(runner, winner)}."
    elif result.other_devices:
        conclusion, advice = f"There is no answer. {OTHER_DEVICES}", f"Run `{typed('doctor')}`."
    else:
        conclusion = "These timings cannot tell yet which server is the fastest."
        advice = _how_to_go_on(result.launches, more)
        ahead = [role for role, gain in sound.items() if gain.verdict == "faster"]
        if role_now := max(ahead, key=lambda role: sound[role].speedup.ratio, default=None):
            advice += f" Since {called[role_now]} is clearly ahead of production, you can also run "
            advice += f"{_promoting(runner, role_now)}."
    sentences.append(conclusion)
    return Verdict(
        winner=winner, fork_over_official=duel, newest_release=official.newest, sentences=sentences, next=advice
    )


def _winner(gains: Mapping[Role, Answer], duel: Answer | None) -> tuple[Role | None, int]:
    """Or else the launches that are still needed. A tie goes to production and then to stock, which are less work."""
    rivals = {role: gain for role, gain in gains.items() if gain.verdict in ("faster", "unknown")}
    if duel and len(rivals) == 2:
        if duel.verdict == "unknown":
            return None, duel.more or 1
        leader: Role = "fork" if duel.verdict == "faster" else "official"
        rivals = {leader: rivals[leader]}
    for role, gain in rivals.items():
        return (role, 0) if gain.verdict == "faster" else (None, gain.more or 1)
    return "production", 0


def _promoting(runner: Runner, role: Role) -> str:
    """`promote` takes the entry without what a set-up or [measure] adds to it, and needs a benchmark of just that."""
    project, production = runner.project, runner.setup.production
    assert production
    choice = as_served(project, runner.request, production.name)
    bare = resolve_setup(project, choice, runner.binary.known_flags)
    flags = {"from_swap": production.name, "setup": None, "model": choice.model}
    if not runner.run.is_of(bare) or bare.our_flags.identity() != runner.setup.our_flags.identity():
        return f"{again(**flags, launches=None)}, which measures the entry as it would be served"
    if production.name == project.config.measure.from_swap:
        del flags["from_swap"]
    return f"`{with_same_setup('promote', **flags, official=role == 'official')}`"


def _how_to_go_on(launches: int, more: int) -> str:
    if launches == MAX_LAUNCHES:
        return f"Stop what else runs on this machine, and run {again(fresh=True, launches=None)}."
    total = min(launches + more, _MOST_GROWTH * launches, MAX_LAUNCHES)
    return f"Run {again(launches=total, fresh=False, json=False)}, which keeps the launches so far."


def _title(official: Official) -> str:
    if not (server := official.server) or not server.release:
        return f"stock {server and server.pin} (built here)"
    return f"the {'newest ' * (server.release == official.newest)}official release {server.release}"


def _traffic(result: BenchResult, runner: Runner, production: Launches) -> str:
    logs = [path.name for path in runner.request.conversations]
    others = [each.name for each in runner.workloads[: len(runner.workloads) - len(logs)]]
    sources = [*[f"your log {', '.join(logs)}"] * bool(logs), *[f"the workloads {', '.join(others)}"] * bool(others)]
    count = sum(sample.phase == "cold" for sample in production[0].samples)
    speed = next(c.decode_tps.mean for c in result.cells if (c.arm, c.workload) == (PRODUCTION, OVERALL))
    requests = f"{count} request{'s' * (count > 1)} from {' and '.join(sources)}"
    found = f"On {requests}, production writes {speed:.1f} tokens a second."
    return found if logs else f"{found} {_NOT_OWN}"
