"""`run --resume`: measure what an unfinished run folder lacks."""

from dataclasses import replace
from pathlib import Path

from msgspec import structs

from bench.analysis.read.saved_run import open_run
from bench.analysis.sweep import Sweep
from bench.errors import BadInput
from bench.experiment import advise, launch, run
from bench.experiment.launch import Flags
from bench.experiment.session import Session, check_files_unchanged, check_plan
from bench.experiment.tune import script as tune
from bench.host import machine
from bench.plan.settings import SETTINGS, Options, Tag, names_of
from bench.processes.messages import Host
from bench.processes.supervisor.supervisor import Supervisor
from bench.store.files import check_writable
from bench.store.folder import RunFolder
from bench.store.headers import SweepHeader
from bench.store.outputs import Copy
from bench.version import VERSION

_SCRIPTS = {"run": run.script, "advise": advise.script, "tune": tune.script}


def begin(supervisor: Supervisor, path: Path, flags: Flags) -> Session:
    folder = open_to_resume(path, flags).folder
    folder.lock()
    try:
        # Read again, since another command may have written until the lock was ours.
        return _reopen(supervisor, replace(open_to_resume(path, flags), folder=folder), flags)
    except BaseException:
        folder.unlock()
        raise


def _reopen(supervisor: Supervisor, saved: Sweep, flags: Flags) -> Session:
    check_writable(saved.folder.raw_path(0, 0))
    copy = None
    was_named = saved.header.options.get("output_file_path") != Options.output_file_path
    is_named = was_named or "output_file_path" in flags
    if saved.header.command == "run" or is_named:
        copy = Copy(Path(saved.plan.options.output_file_path), is_named)
        copy.check_writable()
    hosts = launch.inspect_hosts(supervisor, saved.plan, saved.header.cwd)
    _check_same_machine(saved, hosts)
    if launch.lacking_rpc(saved.plan, hosts):
        raise BadInput(
            f"{saved.folder.path} uses torch RPC, which is missing here; finish it with a torch "
            "that has it, or start a new run"
        )
    check_plan(supervisor, saved.plan, saved.header.extra.wire, hosts)
    session = Session(supervisor, saved, copy)
    if saved.folder.is_empty():  # nothing was measured, so nothing can be mixed
        session.save(files={}, versions=structs.replace(saved.header.versions, actorbench=VERSION))
    else:
        check_files_unchanged(supervisor, saved)
    return session


def script(session: Session) -> None:
    _SCRIPTS[session.run.header.command](session)


def open_to_resume(path: Path, flags: Flags) -> Sweep:
    """The saved run, with the few settings that `flags` may change."""
    if fixed := [name for name in flags if name not in names_of(Tag.RESUME)]:
        raise BadInput(f"--resume keeps the run's settings, so it cannot take --{fixed[0]}")
    folder = RunFolder(path)
    if str(folder.read_header().get("command")) not in _SCRIPTS:
        raise BadInput(f"{path} holds no sweep to resume")
    saved = open_run(folder, SweepHeader)
    if saved.header.files is None:
        raise BadInput(
            f"{path} was begun by actorbench {saved.header.versions.actorbench}, which kept no "
            "record of your files, so it cannot be resumed; start a new run, or read what it has "
            "with `report`"
        )
    copy, cwd = Path(saved.plan.options.output_file_path), Path(saved.header.cwd)
    if cwd.is_dir() and cwd != Path.cwd():
        copy = cwd / copy
    changes = {name: SETTINGS[name].read(text) for name, text in flags.items()}
    options = replace(saved.plan.options, **{"output_file_path": str(copy), **changes})
    return replace(saved, plan=replace(saved.plan, options=options))


def _check_same_machine(saved: Sweep, hosts: list[Host]) -> None:
    before, here = saved.header, machine.describe()
    for name, then, now in (
        ("cpu", before.machine.cpu, here.cpu),
        ("cores", before.machine.cores, here.cores),
        ("torch", before.versions.torch, hosts[0].torch),
        ("GPUs", before.gpus, max(host.gpus for host in hosts)),
    ):
        if then != now:
            raise BadInput(
                f"{saved.folder.path} was begun with {name} {then}, but here it is {now}, so its "
                "points could not be compared; start a new run"
            )
