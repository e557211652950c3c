"""`groupmesh train`: checks everything, starts a mesh, follows the run and stops the mesh."""

import logging
import secrets
import shutil

import grpc

from groupmesh import rpc
from groupmesh.config import Config
from groupmesh.errors import GroupmeshError, UserError
from groupmesh.local.check import settle_and_announce
from groupmesh.local.mesh import Mesh, scratch_folder
from groupmesh.local.preflight import check_model, check_trainable, keep_revision
from groupmesh.local.preview import preview
from groupmesh.local.progress import TrainingProgress
from groupmesh.memory.machine import this_machine
from groupmesh.models.files import locate_model
from groupmesh.models.teacher import locate_teacher
from groupmesh.process.hardware import shares_gpu, teachers_of, vllm_meets_ranks
from groupmesh.runs.checkpoints import latest_checkpoint, versions
from groupmesh.runs.curves import best_step, has_stalled
from groupmesh.runs.directory import Change, RunDirectory
from groupmesh.runs.eval_sets import curve_id, held_out
from groupmesh.runs.records import read_record
from groupmesh.runs.resume import in_words, is_only_code
from groupmesh.runs.staging import StagedRun
from groupmesh.runs.status import running
from groupmesh.v1 import runs_pb2 as pb
from groupmesh.v1.runs_pb2_grpc import RunServiceStub

log = logging.getLogger(__name__)


def train(config: Config) -> RunDirectory:
    check_trainable(config)
    machine = this_machine()
    with scratch_folder() as scratch:
        staged = StagedRun(config, scratch)
        draft, directory = staged.draft, staged.directory
        snapshots = {draft.train_rows: config.data.train}
        if config.data.eval and config.eval.is_scheduled:
            snapshots[draft.eval_rows] = config.data.eval

        with directory.locked():
            saved_step, change = _check_directory(staged)
            if ending := _ending(staged, saved_step):
                if change and not is_only_code(change):
                    key = "trainer.steps" if saved_step == config.trainer.steps else "eval.patience"
                    raise UserError(
                        f"{ending}, so this change would do nothing: {in_words(change)}. To go on "
                        f"with it, raise {key}. To begin again, choose another output_dir"
                    )
                log.info("%s", ending)
                if change:
                    log.warning("%s, which changes none of them", in_words(change))
                return directory
            with Mesh(scratch, directory.logs, queues=True) as mesh:
                if is_scored := config.uses_reward or config.eval.is_scheduled:
                    mesh.start_reward(config)
                mesh.start_standby(config)
                mesh.check_plugins(config)
                if is_scored:
                    mesh.wait_for("reward")
                if chat := check_model(config, snapshots, mesh, draft.media):
                    preview(config, draft.train_rows, chat, mesh, is_new=not saved_step)
                    settle_and_announce(config, machine, draft.train_rows, chat)
                locate_model(config.model, config.model_revision)
                for teacher in teachers_of(config):
                    locate_teacher(teacher)
                if change:  # The groups that it holds were sampled under the old config.
                    shutil.rmtree(directory.redis, ignore_errors=True)
                if change and staged.run.changes:
                    log.info("From step %d on: %s", saved_step + 1, in_words(change))
                staged.install()
                with running(directory):
                    _run(mesh, directory, config, saved_step)
    return directory


def _check_directory(staged: StagedRun) -> tuple[int, Change]:
    """Returns the step to resume from, and how the config differs from the run that is there."""
    directory, config = staged.directory, staged.run.config
    if not directory.description.exists():
        if found := directory.contents():
            raise UserError(f"output_dir: {found[0]} is not from a run, and would be overwritten")
    elif config.model == (previous := directory.read().config).model:
        keep_revision(config, previous)
    checkpoint = latest_checkpoint(directory.checkpoints)
    step = checkpoint.step if checkpoint else 0
    # Reading the records whole warns of any damage, which the trainer would only log.
    lines = sum(1 for path in (directory.metrics, directory.ledger) for _ in read_record(path))
    has_trained = versions(directory.checkpoints) or lines
    return step, staged.settle(directory.root, step, may_replace=not has_trained)


def _ending(staged: StagedRun, step: int) -> str:
    """Says why the run has nothing left to do, if it has not."""
    directory, config = staged.directory, staged.run.config
    results = list(read_record(directory.evaluations))
    if not step or any(line["step"] > step for line in read_record(directory.metrics)):
        return ""
    if step == config.trainer.steps:
        is_done = any(line["step"] == step for line in results) or not config.eval.every
        return f"{directory.root} has trained its {step} steps" if is_done else ""
    if patience := config.eval.patience:
        prompts = held_out(staged.draft.eval_rows, config.eval.limit)
        if has_stalled(results, curve_id(config, staged.run.code, prompts), patience):
            return _early_stop(directory, config, step)
    return ""


def _early_stop(directory: RunDirectory, config: Config, step: int) -> str:
    return (
        f"{directory.root} stopped early, at step {step}, after {config.eval.patience} "
        "evaluations without a new best (eval.patience)"
    )


def _run(mesh: Mesh, directory: RunDirectory, config: Config, saved_step: int) -> None:
    action = f"Resuming from step {saved_step}" if saved_step else "Training"
    log.info("%s: %s, in %s", action, config.model, directory.root)
    mesh.start_coordinator(directory.redis)
    if config.needs_engine:
        mesh.start_engines(config, teachers=teachers_of(config))
    # vLLM takes whatever fills its GPU while it starts for its own use, and shrinks its cache.
    # And the trainer can put an engine to sleep, to load its own weights, only once that is up.
    if vllm_meets_ranks(config) or shares_gpu(config):
        mesh.wait_for(*mesh.engines)
    mesh.wait_for("coordinator")
    mesh.supervisor.recovery = config.recovery
    try:
        with (
            mesh.noted_in(directory.mesh),
            TrainingProgress(directory, config, saved_step) as progress,
        ):
            run = mesh.supervisor.watch(follow_run(mesh, directory, progress))
    except KeyboardInterrupt:
        log.info("Saving. Run the same command to resume. Ctrl-C again stops at once")
        mesh.stop_trainers()
        raise
    if run.state == pb.RUN_STATE_FAILED:
        raise (UserError if run.user_error else GroupmeshError)(run.error)
    progress.show_evaluations(through=run.step)
    if run.state == pb.RUN_STATE_SUCCEEDED and run.step < config.trainer.steps:
        log.info("%s", _early_stop(directory, config, run.step))
    if best := best_step(read_record(directory.evaluations)):
        log.info(
            "The best evaluation is of step %d, which is kept as %s@best", best, directory.root
        )


async def follow_run(mesh: Mesh, directory: RunDirectory, progress: TrainingProgress) -> pb.Run:
    async with rpc.connect(mesh.address["coordinator"]) as channel:
        stub = RunServiceStub(channel)
        request = pb.CreateRunRequest(
            parent="teams/local",
            run_id="main",
            directory=str(directory.root),
            request_id=secrets.token_hex(16),
        )
        run = pb.Run(name="teams/local/runs/main")

        async def watch() -> None:
            await stub.CreateRun(request)  # It is idempotent, and Redis may have lost the run.
            mesh.release_trainers()
            async for response in stub.WatchRun(pb.WatchRunRequest(name=run.name)):
                run.CopyFrom(response.run)
                progress.show(run)

        while True:
            try:
                await rpc.outlast_outage(watch)
                return run
            except grpc.aio.AioRpcError as error:
                if error.code() != grpc.StatusCode.NOT_FOUND:
                    raise GroupmeshError(rpc.reason_for(error)) from None
                log.warning("Redis has lost the run, which goes on from its last checkpoint")
