"""Makes a build production under the same id, and undoes that."""

import shutil
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from llama_suffix.build.stage import MANIFEST, Stage, changed_files
from llama_suffix.core import console, fingerprints
from llama_suffix.core.errors import PROGRAM, Failure
from llama_suffix.core.files import appearing
from llama_suffix.core.hints import again, typed
from llama_suffix.core.listings import write_listing
from llama_suffix.core.project import Project
from llama_suffix.deploy.checks import check_reply, reply_before, soak
from llama_suffix.deploy.entry_command import EntryCommand, Outcome, production_entry
from llama_suffix.deploy.entry_text import rewrite
from llama_suffix.deploy.evidence import Candidate, evidence_for, official_candidate
from llama_suffix.llama.flags import ADDRESS, Flags
from llama_suffix.llama.server_files import binary_fingerprint, libraries_in
from llama_suffix.measure import tested_servers
from llama_suffix.measure.definitions import GateDefinition, MeasureRequest
from llama_suffix.measure.runner import Arm
from llama_suffix.measure.tested_servers import TestedServer
from llama_suffix.setups import SetupChoice, as_served, resolve_setup
from llama_suffix.swap.config import Entry, SwapConfig, parse
from llama_suffix.swap.config_editor import ConfigFile
from llama_suffix.swap.control import Evicted
from llama_suffix.swap.processes import swap_process
from llama_suffix.swap.promotions import RECORD, Promotion, all_promotions, is_named_in, new_folder
from llama_suffix.swap.reservation import Reservation, reserved, restore_after_kill


def promote(
    project: Project,
    request: MeasureRequest,
    *,
    official: bool = False,
    skip_gate: bool = False,
    soak_minutes: float = 0,
    dry: bool = False,
) -> Outcome:
    if not dry:
        restore_after_kill(project)
    config = SwapConfig.of(project)
    entry = production_entry(project, config, request.from_swap)
    file = ConfigFile.read(entry.file)
    candidate, command = _prepared(project, entry, replace(request, from_swap=entry.id), official=official)
    binary, folder = candidate.binary, command.server.parents[1]
    serving = [each for each in all_promotions(project) if each.is_in_effect(config)]
    is_served = any((each.id, each.binary_fingerprint) == (entry.id, binary.fingerprint) for each in serving)
    if is_served and command.flags.identity() == command.flags_now.identity():
        return Outcome(entry.id, "unchanged")
    evidence = evidence_for(project, candidate, entry.id, skip=skip_gate)
    result = Outcome(entry.id, "shown", change=rewrite(file, command))
    fields = sorted(file.fields_set[entry.id])
    if dry:
        return result
    file.require_writable()
    if (process := swap_process(project)) and not process.watches_config:
        raise Failure(
            "llama-swap runs without -watch-config, so the new entry could be neither checked nor taken back.",
            "Restart it with -watch-config.",
        )
    workloads = request.defined(project, GateDefinition, "gate").load_workloads(project) if soak_minutes else []
    console.note(result.change)
    soaks = f"soaks the candidate for {soak_minutes:g} minutes, " * bool(soak_minutes)
    plan = f"This unloads its models when it is idle, {soaks}changes {entry.id!r} as shown, and loads and checks it."
    with reserved(project, plan, yes=request.yes, stops_all=True) as reservation:
        promotion = Promotion(
            file=folder / RECORD,
            id=entry.id,
            started=datetime.now(UTC),
            binary=binary.description,
            binary_fingerprint=binary.fingerprint,
            server=command.server,
            server_sha256=fingerprints.of_file(binary.path),
            flags=command.flags.public(),
            config=entry.file,
            config_sha256_before=fingerprints.of_bytes([file.original]),
            config_sha256_after=fingerprints.of_bytes([file.content]),
            fields=fields,
            fields_sha256=file.seal_of(entry.id, fields),
            evidence=evidence,
            way_back=f"Run `{PROGRAM} rollback`. By hand, copy the entry from the file config-before beside this one.",
        )
        promotion.update()
        try:
            file.write(file.original, promotion.config_before)
            _copy_server(binary, command.server)
            before = reply_before(reservation.control, entry.id)
            if soak_minutes:
                copy = Arm("candidate", replace(binary, path=command.server), candidate.flags)
                evidence.soak = soak(reservation, candidate.setup, copy, workloads, soak_minutes, folder)
            project.workspace.drafter_caches.mkdir(exist_ok=True)
            result.backups, result.reloaded = reservation.change_config([file])
            reservation.load(entry.id)
            server = reservation.control.ready_servers().get(entry.id)
            if server and server.model.cmd and not is_named_in(folder, server.model.cmd):
                advice = "Check that it runs with -watch-config, and reads swap.config."
                raise Failure("llama-swap still runs the old command.", advice)
            evidence.reply = check_reply(reservation.control, entry.id, before)
        except Failure as failure:
            with suppress(OSError):  # a full disk must not hide the cause
                promotion.update(failure=failure.cause.splitlines()[0], evidence=evidence)
            raise Failure(f"{entry.id!r} was not promoted. {failure.cause}", failure.next_step) from None
        promotion.update(finished=datetime.now(UTC), evidence=evidence, backups=result.backups)
        reservation.keep()
    return replace(result, action="promoted", record=promotion.file)


def _prepared(project: Project, entry: Entry, choice: SetupChoice, *, official: bool) -> tuple[Candidate, EntryCommand]:
    """What is to be served, and the entry's command for a copy of it, whose flags that server has checked."""
    if choice.model and (own := as_served(project, choice, entry.id)) != choice:
        served, named = (resolve_setup(project, each) for each in (own, choice))
        if served.facts.fingerprint != named.facts.fingerprint:
            cause = f"{entry.id!r} would still serve {served.model.name}, so runs on {named.model.name} prove nothing."
            raise Failure(cause, f"Run {again(model=None)}.")
    stock = official_candidate(project, choice) if official else None
    binary = stock.binary if stock else tested_servers.candidate(project, choice.candidate)
    extra = Flags.parse(choice.flags or "", "--flags", binary.known_flags)
    if moved := ADDRESS & set(extra.names):
        raise Failure(f"With another {min(moved)}, llama-swap would not find the server.", "Take it out of --flags.")
    copy = new_folder(project, binary.fingerprint) / "server" / binary.path.name
    command = EntryCommand.of(project, entry, copy, extra)
    if stock and (drafting := stock.stock_drafting):
        command = command.for_stock(drafting, extra)
        command.check(project, binary.path)
        return stock, command
    setup = resolve_setup(project, choice, binary.known_flags)
    command = command.for_suffix(project, entry.id, extra, setup.model_drafters)
    command.check(project, binary.path)
    return Candidate(binary, setup, setup.our_flags), command


def _copy_server(binary: TestedServer, server: Path) -> None:
    """A folder of its own, which no build, `clean` or other entry touches."""
    origin = binary.path.parent
    stage = Stage.holding(origin)
    if stage and (changed := changed_files(origin, stage.manifest)):
        rebuild = typed("build", profile=stage.manifest.profile)
        raise Failure(f"{changed[0]} in {origin} has changed since it was built.", f"Run `{rebuild}`.")
    files = [binary.path, *libraries_in(origin).values(), *origin.glob("*.so.*"), *origin.glob("*.spv")]
    files = [origin / name for name in (*stage.manifest.files, MANIFEST)] if stage else files
    with appearing(server.parent) as draft:
        draft.mkdir()
        for path in filter(Path.is_file, files):
            shutil.copy2(path, draft / path.name)
        if not stage:  # a stage brings its manifest
            write_listing(server.parent, draft)
    if binary_fingerprint(server) != binary.fingerprint:
        raise Failure(f"The copy of {origin} differs from what was measured.", "Run the command again.")


def rollback(project: Project, *, now: bool = False, yes: bool = False) -> Outcome:
    try:
        restore_after_kill(project)
    except Failure as failure:  # the promoted server may be what cannot be loaded
        console.warn(failure.cause)
    config = SwapConfig.of(project)
    promotion = _last(project, config)
    result = Outcome(promotion.id, "rolled back", record=promotion.file)
    if not promotion.is_in_effect(config):  # a killed rollback has done all but say so
        promotion.update(rolled_back=datetime.now(UTC))
        return result
    file = _with_old_entry(config, promotion, yes=yes)
    plan = f"This puts back the entry {promotion.id!r} from before promotion {promotion.folder.name}."
    with reserved(project, plan, yes=True, stops_all=True, is_urgent=True, waits=not now) as reservation:
        promotion.update(rollback_started=datetime.now(UTC))
        result.backups, result.reloaded = reservation.change_config([file])
        if result.reloaded:
            _check_old_entry(reservation, promotion)
        reservation.keep()
        promotion.update(rolled_back=datetime.now(UTC))
        console.note("The old entry is back in the config.")
    return result


def _check_old_entry(reservation: Reservation, promotion: Promotion) -> None:
    """Only a fault of the old server itself keeps the promoted one. Traffic that takes its place is none."""
    id, control, beside_it = promotion.id, reservation.control, None
    try:
        reservation.load(id)
        beside_it = set(control.settled())
        check_reply(control, id, None)
    except Failure as failure:
        running = set(control.settled())
        if not isinstance(failure, Evicted) and (beside_it is None or id in running or running <= beside_it):
            raise Failure(
                f"The old entry does not work any more, so the promoted one stays. {failure.cause}",
                f"Check the binary and the model that {promotion.config_before} names.",
            ) from None
        console.warn(f"{id!r} started, but requests for another model came before its reply could be checked.")


def _last(project: Project, config: SwapConfig) -> Promotion:
    promotions = all_promotions(project, config)
    newest = next((each for each in promotions if each.may_serve), None)
    for each in promotions:
        if each.is_in_effect(config) or (each is newest and _was_put_back(each, config)):
            return each
    raise Failure(
        "No entry of the llama-swap config runs a promoted build, so there is nothing to roll back.",
        f"The records of earlier promotions are in {project.workspace.promotions}." if promotions else "",
    )


def _was_put_back(promotion: Promotion, config: SwapConfig) -> bool:
    path = config.file_with("models", promotion.id)
    if not promotion.rollback_started or not path:
        return False
    id, fields = promotion.id, promotion.fields
    return ConfigFile.read(path).seal_of(id, fields) == promotion.old_config().seal_of(id, fields)


def _with_old_entry(config: SwapConfig, promotion: Promotion, *, yes: bool) -> ConfigFile:
    path = config.file_with("models", promotion.id) or promotion.config
    file = ConfigFile.read(path)
    if file.seal_of(promotion.id, promotion.fields) != promotion.fields_sha256:
        edited = f"The {' or '.join(promotion.fields)} of {promotion.id!r} was edited after the promotion."
        if not yes and not console.confirmed(f"{edited} Undo that too?"):
            raise Failure(f"{edited} A rollback would undo that too.", f"Run {again(yes=True)}. A backup is kept.")
    file.require_writable()
    file.take_fields(promotion.id, promotion.fields, promotion.old_config())
    SwapConfig(config.documents | {path: parse(file.text, path)}).entry(promotion.id)  # its macros may be gone
    return file
