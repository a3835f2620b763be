"""The replay, costs, captures and corpus commands."""

from dataclasses import asdict
from pathlib import Path

from llama_suffix.core import console
from llama_suffix.core.command_line import for_shell
from llama_suffix.core.errors import Failure
from llama_suffix.core.hints import typed
from llama_suffix.tasks.arguments import SourceFlags, between, find_project, flag, number, one_of
from llama_suffix.tasks.command import command


@command(json=True)
def replay(
    upstream: SourceFlags,
    trace: str | None = flag("A chat log, in any form of docs/logs.md. By default a small sample."),
    costs: str | None = flag("A file of cost profiles. By default the shipped ones, and ./costs.json for a name."),
    cost_profile: str | None = flag("The cost profile; by default the one that fits the pin, or the first in --costs."),
    policy: str = flag("cost, which is the server's default, or fixed for the SuffixDecoding paper's rule.", "cost"),
    seed: str = flag("The seed of the simulated timing noise and of the simulated MTP.", "1"),
    window: str | None = flag(
        "The rollback window of suffix, as --spec-suffix-window sets it. By default the server's."
    ),
    head_percent: str | None = flag("The size of MTP's short head, as --spec-draft-head-percent sets it."),
    max_tokens: str = flag("How much of the log to replay, prompts included.", "1000000"),
    slots: str = flag("How many conversations are served at once.", "1"),
    short_head: bool = flag("With --no-short-head, MTP drafts from the whole output matrix, as in stock.", True),
) -> None:
    """Predict the gain of suffix over the best stock flags on recorded conversations, with no model."""
    from llama_suffix.chats.conversations import LogSummary, read_conversations
    from llama_suffix.replay.cost_profiles import choose_profile, costs_with, profile_for_pin, shipped_costs
    from llama_suffix.replay.prediction import ENOUGH_TOKENS, NO_SHORT_HEAD, predict
    from llama_suffix.replay.simulator import Conditions, Policy, Simulator
    from llama_suffix.replay.trace import MAX_TOKENS

    project = upstream.project()
    policies: tuple[Policy, ...] = ("cost", "fixed")
    if head_percent is not None and not short_head:
        raise Failure("--head-percent gives a size to the head that --no-short-head turns off.", "Leave one out.")
    conditions = Conditions(
        slots=number("--slots", slots, between(1, 16)),
        seed=number("--seed", seed, between(0, 2**31)),
        policy=one_of("--policy", policy, policies),
        suffix_window=number("--window", window, between(0, 64)),
        head_percent=number("--head-percent", head_percent, between(1, 100)) if short_head else NO_SHORT_HEAD,
    )
    limit = number("--max-tokens", max_tokens, between(1, MAX_TOKENS))
    file = Path(costs).expanduser() if costs else costs_with(project, cost_profile)
    name, profile = choose_profile(file, cost_profile)
    log = Path(trace).expanduser() if trace else shipped_costs(project).with_name("sample.jsonl")
    next(read_conversations(log), None)  # a wrong file should not wait for a compile

    with project.locked() as project:
        simulator = Simulator(project, upstream.kind)
        if not costs and not cost_profile:
            fitting, reason = profile_for_pin(project)
            name, profile = choose_profile(file, fitting)
            console.note(f"Using the cost profile {name}, since {reason}.")
        if conditions.head_percent not in (None, NO_SHORT_HEAD) and not profile.has_short_head:
            console.warn(f"--head-percent has no effect, as the cost profile {name} has no mtp_head_share.")
        summary = LogSummary(log.name)
        tokens = simulator.read(log, summary, limit)
        del simulator.tokenizer  # it takes more memory than all the rest
        summary.say()
        if tokens.is_cut:
            console.warn(f"Only the first {limit:,} tokens of the log are replayed. --max-tokens changes that.")
        result = predict(simulator, tokens, profile, conditions)
    read = {"log": summary, "whole_log": not tokens.is_cut, "enough_text": result.tokens >= ENOUGH_TOKENS}
    console.result("", {"trace": log, "cost_profile": name, "simulated": True, **asdict(result), **read})
    if not read["enough_text"]:
        more = "Raise --max-tokens" if tokens.is_cut else "Give a longer log"
        console.out.print(
            f"That is too little text to tell what suffix gains: the replies have {result.tokens} tokens, "
            f"and it takes at least {ENOUGH_TOKENS:,}. {more}."
        )
        return
    is_tunable = profile.has_confidence or not profile.mtp_tokens
    rival = "the best-tuned stock server" if is_tunable else f"stock with MTP at {profile.mtp_tokens} tokens"
    console.out.print(f"In this simulation, suffix runs at {result.over_tuned_stock:.2f} times the speed of {rival}.")
    setting = f" in {result.slots} slots" if result.slots > 1 else ""
    setting += ", with no short head" if profile.has_confidence and not result.short_head else ""
    console.out.print(f"{log.name} under {name}: {result.requests} requests, {result.tokens} tokens{setting}")
    for drafter, speed in result.tokens_per_second.items():
        label, ratio = (drafter, result.speedup[drafter]) if drafter in result.speedup else (result.baseline, 1)
        passes = f" {result.passes_per_step[drafter]:6.2f} passes a step" if result.slots > 1 else ""
        console.out.print(f"  {label:<12}{speed:9.1f} t/s {ratio:6.2f}x{passes}")
    console.out.print(f"The best stock flags were: {result.tuned_stock_flags}")
    if not is_tunable:
        caveat = ", and might get much of that gain" if round(result.over_tuned_stock, 2) > 1 else ""
        console.out.print(
            f"MTP's flags cannot be tuned under this cost profile{caveat}. "
            "The shipped profile b70-b10488 can tune them."
        )
    if result.slots == 1:
        first = result.learning
        console.out.print(
            f"On the first {first.requests} requests suffix gives {first.new_server:.2f}x in a new server, "
            f"and {first.experienced_server:.2f}x in one that has learned its costs."
        )


@command(json=True)
def costs(
    url: str | None = flag("A running llama-server, stock or patched. Its API key is read from LLAMA_API_KEY."),
    name: str = flag("The name of the new cost profile.", "measured"),
    out: str = flag("The file to add the cost profile to.", "costs.json"),
    context: str = flag("The tokens of context before the timed batches, as in your usual requests.", "1024"),
    rollback_window: str | None = flag("Drafted tokens that can be taken back; 0 for a hybrid with no MTP."),
    yes: bool = flag("Load the model without asking, if --url leads through the configured llama-swap.", False),
) -> None:
    """Measure a cost profile for replay on a running server, with about 150 short requests."""
    from llama_suffix.replay.cost_probe import measure_profile
    from llama_suffix.replay.cost_profiles import load_profiles, store_profile
    from llama_suffix.swap.reservation import ask_before_sending_to

    if not url:
        raise Failure("There is no server to measure.", "Name it, as in --url http://127.0.0.1:8080.")
    if name == "version":
        raise Failure("A profile cannot be named 'version'.", "Choose another --name.")
    path = Path(out).expanduser()
    if path.exists():
        load_profiles(path)  # refuse some other file before the server is kept busy
    window = number("--rollback-window", rollback_window, between(0, 1024))
    context_tokens = number("--context", context, between(0, 1 << 20))
    project = find_project()
    ask_before_sending_to(project, url, yes=yes)
    profile = measure_profile(url, context_tokens, window)
    store_profile(path, name, profile)
    rows = "".join(f"{size:5}{ms:8.1f}\n" for size, ms in profile.verify_ms.items())
    log = next(map(project.path, project.config.measure.conversations), None)
    rows += f"A change of batch size adds {profile.switch_ms:.2f} ms.\n"
    if profile.has_short_head:
        rows += (
            f"The output matrix is {profile.mtp_head_share:.0%} of an MTP call, "
            f"and the short head's trip adds {profile.head_trip_ms:.2f} ms.\n"
        )
    text = f"batch      ms\n{rows}Replay with it:\n  {typed('replay', trace=log, costs=path, cost_profile=name)}"
    console.result(text, {"path": path, "name": name, "profile": profile.as_stored()})


@command(json=True)
def captures(
    from_swap: str | None = flag("The entry whose chats to save. By default measure.from_swap, or else all."),
    out: str | None = flag("The folder to add them to. By default one in .work/captures."),
) -> None:
    """Save the chats that llama-swap has served lately, as a log for replay, bench and corpus."""
    from llama_suffix.swap.captures import save_captures

    project = find_project()
    saved = save_captures(
        project, from_swap or project.config.measure.from_swap, Path(out).expanduser() if out else None
    )
    console.result(f"Saved {saved.new} new requests, so {saved.folder} now holds {saved.files}.", saved)
    console.note(f"next: Run `{typed('replay', trace=saved.folder)}`.")


@command(json=True)
def corpus(
    from_: list[str] | None = flag("A chat log, a text file or a source folder; may be repeated.", repeatable=True),
    out: str = flag("The corpus to write.", "corpus.jsonl"),
    prompts: bool = flag("Take all messages of a log, not only the assistant's.", False),
    max_mib: str = flag("The most text to take, in MiB. The server's default limit holds about 16.", "16"),
) -> None:
    """Make a corpus for --spec-suffix-corpus from logs or source folders."""
    from llama_suffix.chats.corpus import make_corpus

    inputs = [Path(each).expanduser() for each in from_ or []]
    limit = number("--max-mib", max_mib, between(0, 1024)) << 20
    made = make_corpus(inputs, Path(out).expanduser().resolve(), max_bytes=limit, prompts=prompts)
    for log in made.logs:
        log.say()
    if made.skipped:
        console.warn(
            f"Left out {len(made.skipped)} files that are not plain text or over 1 MiB, such as {made.skipped[0]}."
        )
    if made.keys:
        console.warn(f"Left out what looks like a key or its header in {made.keys} places.")
    if made.over_limit:
        console.warn(f"Left out {made.over_limit} texts that did not fit into --max-mib {max_mib}.")
    flags = for_shell(["--spec-type", "suffix", "--spec-suffix-corpus", made.path])
    text = f"Wrote {made.documents} texts ({made.text_bytes:,} bytes). Start the server with:\n  {flags}"
    console.result(text, made)
