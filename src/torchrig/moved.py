"""Keeps the import paths of earlier releases working. What moves gets a line in MOVED."""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_COLOURS = ("BLUE", "ORANGE", "GREEN", "RED", "SKY", "PINK", "INDIGO", "OLIVE", "GREY", "MARKERS")
# All paths are under `torchrig`.
MOVED = {
    # A module's old path, and the module that took its place.
    "archive.container": "results.archive_zip",
    "archive.drawn": "study.publish.verify_outputs",
    "archive.metadata": "study.publish.metadata",
    "archive.pack": "study.publish.pack",
    "archive.scrub": "study.publish.scrub",
    "archive.statistics": "study.publish.verify_statistics",
    "archive.study_files": "study.publish.study_files",
    "archive.verify": "study.publish.verify",
    "contention": "hardware.contention",
    "datasheets": "hardware.datasheets",
    "devices": "hardware.devices",
    "errors": "core.errors",
    "files": "core.files",
    "forecasting.hollow": "models.meta_init",
    "forecasting.measured": "forecasting.measured_machine",
    "forecasting.outcome": "forecasting.answers",
    "forecasting.pretending": "models.fake_tensors",
    "forecasting.recomputing": "forecasting.activation_checkpointing",
    "forecasting.rules": "forecasting.operator_costs",
    "forecasting.splitting": "forecasting.tensor_parallel",
    "forecasting.subject": "forecasting.traced_model",
    "lifeline": "core.parent_watchdog",
    "locations": "core.locations",
    "machine": "hardware.machine",
    "methods.accounts": "parallel.accounting",
    "methods.alignment": "tuning.alignment",
    "methods.baselines": "parallel.baselines",
    "methods.batches": "tuning.batch_search",
    "methods.bubbles": "parallel.pipeline.bubbles",
    "methods.costs": "tuning.emulation",
    "methods.forecasts": "forecasting.rows",
    "methods.gpu_checks": "self_test",
    "methods.large": "tuning.gpu_sized_models",
    "methods.learning": "parallel.data.loss_curve",
    "methods.operators": "profiling.operators",
    "methods.phases": "profiling.phases",
    "methods.pipelines": "parallel.pipeline.layouts",
    "methods.products": "roofline.gemm",
    "methods.replicas": "parallel.data.layouts",
    "methods.roofline": "roofline.bandwidth",
    "methods.scaling": "parallel.data.layouts",
    "methods.serving": "inference.decoding",
    "methods.settings": "tuning.tuner",
    "methods.shares": "parallel.batch_split",
    "methods.strategies": "parallel.runner",
    "methods.team": "parallel.rank_group",
    "methods.utilization": "tuning.mfu",
    "methods.variants": "tuning.variants",
    "metrics": "core.metrics",
    "models.batch_size": "tuning.batch_search",
    "models.borrow": "models.functional_module",
    "models.decoding": "inference.decoding",
    "models.elements": "models.tensor_values",
    "models.flops": "models.flop_counter",
    "models.nested": "models.pytree",
    "models.profiling": "profiling.profiler",
    "numerics.between": "accuracy.judge.between_modules",
    "numerics.borrow": "models.functional_module",
    "numerics.candidate": "accuracy.judge.candidate",
    "numerics.command": "accuracy.command",
    "numerics.compare": "accuracy.api",
    "numerics.diagnosis": "accuracy.diagnosis",
    "numerics.draws": "accuracy.record.rng",
    "numerics.dynamo": "torch_internals.dynamo",
    "numerics.end_to_end": "accuracy.record.end_to_end",
    "numerics.errors": "checks.tensor_error",
    "numerics.judge": "accuracy.judge.calibration",
    "numerics.matmul": "roofline.gemm",
    "numerics.modes": "accuracy.replay.rounding",
    "numerics.operators": "accuracy.judge.faulty_operator",
    "numerics.pairing": "accuracy.replay.pairing",
    "numerics.passes": "accuracy.judge.passes",
    "numerics.peers": "accuracy.peers",
    "numerics.recording": "accuracy.record.run",
    "numerics.reference": "accuracy.judge.reference",
    "numerics.regions": "accuracy.judge.compiled",
    "numerics.replay": "accuracy.replay.case",
    "numerics.reproducer": "accuracy.judge.reproducer",
    "numerics.saved": "accuracy.saved_reference",
    "numerics.sharded.across": "accuracy.sharded.all_ranks",
    "numerics.sharded.averaging": "accuracy.sharded.gradient_averaging",
    "numerics.sharded.lockstep": "accuracy.sharded.lockstep",
    "numerics.sharded.shards": "accuracy.sharded.shards",
    "numerics.sharded.spread": "accuracy.sharded.outputs",
    "numerics.sharded.symptoms": "accuracy.sharded.symptoms",
    "numerics.sharded.wrappers": "accuracy.sharded.wrappers",
    "numerics.step": "accuracy.judge.optimizer_step",
    "numerics.store": "accuracy.record.store",
    "numerics.tensor_files": "accuracy.tensor_files",
    "numerics.tuning": "tuning.settings",
    "numerics.understudy": "accuracy.replay.reference_fallback",
    "operations": "core.flop_rules",
    "parallel.cuts": "parallel.pipeline.cuts",
    "parallel.data": "parallel.data.replica",
    "parallel.fsdp": "parallel.data.fsdp",
    "parallel.heads": "parallel.tensor.local_shapes",
    "parallel.linear": "parallel.tensor.linear",
    "parallel.loader": "parallel.data.loss_curve",
    "parallel.one_process": "parallel.data.nn_data_parallel",
    "parallel.pipeline": "parallel.pipeline.strategy",
    "parallel.placement": "parallel.pipeline.placement",
    "parallel.plans": "parallel.tensor.plans",
    "parallel.stage": "parallel.pipeline.stage",
    "parallel.stages": "parallel.pipeline.stages",
    "parallel.tensor": "parallel.tensor.split",
    "parallel.timeline": "parallel.pipeline.timeline",
    "record": "core.record",
    "report.authored": "report.authored.own_items",
    "report.freshness": "study.report_freshness",
    "report.generic": "report.figures.generic",
    "report.latex": "report.render.latex",
    "report.lettering": "report.figures.figure_labels",
    "report.looks": "report.style",
    "report.numbers": "core.formatting",
    "report.own_figures": "report.authored.own_figures",
    "report.own_tables": "report.authored.own_tables",
    "report.pages": "report.render.pages",
    "report.picks": "report.authored.selection",
    "report.plots": "report.figures.plots",
    "report.results": "results.records",
    "report.setup": "report.tables.setup",
    "report.strategies": "report.tables.strategies",
    "report.tables": "report.tables.row_tables",
    "report.views.generic": "report.figures.generic",
    "signature": "core.signature",
    "sources": "core.sources",
    "spec": "core.spec",
    "stats": "core.stats",
    "study.archived": "study.publish.verify_inputs",
    "study.archiving": "study.publish.pack",
    "study.attempt": "study.run.attempt",
    "study.cluster": "study.runtimes.cluster",
    "study.command_line": "study.config.model_arguments",
    "study.commands": "study.runtimes.commands",
    "study.config": "study.config.reading",
    "study.cuda": "study.runtimes.cuda",
    "study.digests": "study.inputs.digests",
    "study.downloads": "study.runtimes.downloads",
    "study.fingerprint": "study.plan.fingerprint",
    "study.freshness": "study.report_freshness",
    "study.jobs": "study.config.jobs",
    "study.listing": "study.plan.listing",
    "study.node": "study.run.node",
    "study.opening": "study.load",
    "study.parameters": "study.config.parameters",
    "study.peaks": "study.run.shared_peak",
    "study.presentation": "study.config.presentation",
    "study.process": "study.run.process",
    "study.progress": "study.run.progress",
    "study.provenance": "study.run.provenance",
    "study.reuse": "study.plan.reuse",
    "study.rig": "adapter.rig",
    "study.runtime": "study.runtimes.engines",
    "study.schema": "study.config.schema",
    "study.study_files": "study.publish.study_files",
    "study.usage": "study.inputs.used_files",
    "study.values": "study.config.values",
    "study.variables": "study.runtimes.variables",
    "study.verify": "study.publish.verify",
    "timing.batch_size": "tuning.batch_search",
    "timing.datasheets": "hardware.datasheets",
    "timing.matmul": "roofline.gemm",
    "timing.tuning": "tuning.settings",
    "traces.accounts": "traces.analysis.step_breakdown",
    "traces.analysis": "traces.analyze",
    "traces.ascend": "traces.readers.ascend",
    "traces.calls": "traces.analysis.collectives",
    "traces.collectives": "traces.analysis.collectives",
    "traces.costs": "traces.analysis.operator_time",
    "traces.cpu": "traces.analysis.cpu",
    "traces.differences": "traces.analysis.differences",
    "traces.figures": "traces.analyze",
    "traces.findings": "traces.analysis.findings",
    "traces.gpu": "traces.analysis.gpu",
    "traces.inputs": "traces.operator_inputs",
    "traces.intervals": "traces.analysis.intervals",
    "traces.kernels": "traces.analysis.kernels",
    "traces.pictures": "traces.analysis.plot_data",
    "traces.ranks": "traces.analysis.ranks",
    "traces.shapes": "traces.analysis.shapes",
    "traces.sizes": "traces.analysis.operator_sizes",
    "traces.source": "traces.readers.trace_files",
    "traces.stream": "traces.readers.chrome_json",
    "traces.tables": "traces.event_model",
    "traces.text": "traces.terminal",
    "worker.checks": "worker.verdicts",
    "worker.curves": "worker.more_ranks",
    "worker.device": "hardware.devices",
    "worker.neighbours": "worker.contention_monitor",
    "worker.nodes": "worker.multi_node",
    "worker.ranks": "parallel.ranks",
    "worker.sources": "core.sources",
    "worker.transports": "worker.nccl_transport",
    "xla": "hardware.xla",
    # MODULE:NAME with the module's present path, and the name's new module, or new MODULE:NAME.
    "accuracy.judge.calibration:judge": "released.accuracy",
    "accuracy.judge.calibration:unit": "accuracy.judge.calibration:unit_roundoff",
    "accuracy.judge.optimizer_step:Step": "accuracy.judge.optimizer_step:OptimizerStepCheck",
    "accuracy.judge.passes:Pass": "accuracy.judge.passes:PrecisionPass",
    "accuracy.judge.passes:Recorded": "accuracy.judge.passes:RecordedReference",
    "accuracy.record.end_to_end:Comparer": "accuracy.record.end_to_end:EndToEndComparer",
    "accuracy.record.run:Call": "accuracy.record.run:RecordedCall",
    "accuracy.record.run:Keeper": "accuracy.record.run:TensorSnapshots",
    "accuracy.record.run:Run": "accuracy.record.run:ModelRun",
    "accuracy.record.run:Side": "accuracy.record.run:ModelSetup",
    "accuracy.record.run:fresh": "accuracy.record.run:make_input",
    "accuracy.record.store:Kept": "accuracy.record.store:StoredTensor",
    "accuracy.record.store:Layout": "accuracy.record.store:TensorLayout",
    "accuracy.replay.case:Case": "accuracy.replay.case:ReplayCase",
    "accuracy.replay.case:Pair": "accuracy.replay.case:CallPair",
    "accuracy.replay.rounding:SameDraws": "accuracy.record.rng:SharedRandomMode",
    "accuracy.replay.rounding:Wide": "accuracy.replay.rounding:Float64Mode",
    "checks.tensor_error:gradients": "models.snapshots",
    "checks.tensor_error:snapshot": "models.snapshots",
    "checks.tensor_error:weights": "models.snapshots",
    "core.flop_rules:bus_factor": "core.bus_bandwidth",
    "models.functional_module:Borrowed": "models.functional_module:TensorCopies",
    "models.functional_module:Model": "released.accuracy",
    "traces.analysis.cpu:innermost": "released.host",
    "traces.analysis.gpu:Gpu": "traces.analysis.gpu:DeviceActivity",
    "traces.readers.trace_files:Foreign": "traces.readers.trace_files:NotATraceError",
    "tuning.mfu:Peaks": "tuning.mfu:MfuPeaks",
    "profiling.operators:Peaks": "profiling.operators:OperatorPeaks",
    "profiling.operators:measure_peak": "profiling.operators:record_peak_rate",
    "profiling.operators:LONGEST_PRODUCT_S": "roofline.peak:LONGEST_GEMM_S",
    "roofline.bandwidth:relate_to_peak": "roofline.peak:record_percent_of_peak",
    "core.parent_watchdog:hold": "core.parent_watchdog:acquire_lock",
    "core.parent_watchdog:is_held": "core.parent_watchdog:is_locked",
    "core.parent_watchdog:take_forks_along": "core.parent_watchdog:kill_forks_with_parent",
    "parallel.data.replica:Reference": "released.step_checks",
    "parallel.pipeline.strategy:flat": "released.step_checks",
    "parallel.pipeline.strategy:on_one_device": "released.step_checks",
    "parallel.tensor.split:Dense": "released.step_checks",
    "parallel.tensor.split:mixed_adam": "released.step_checks",
    "tuning.settings:Yardstick": "released.step_checks",
    "parallel.rank_group:Team": "parallel.rank_group:RankGroup",
    "parallel.collectives:bus_factor": "core.bus_bandwidth",
    "parallel.data.nn_data_parallel:SplitOverDevices": "parallel.pipeline.two_devices",
    "parallel.data.replica:in_one_process": "parallel.data.nn_data_parallel",
    "parallel.pipeline.stages:CannotSplit": "parallel.graph",
    "parallel.tensor.split:BLOCK_PLAN": "parallel.tensor.plans",
    "parallel.tensor.split:resolve": "parallel.tensor.plans",
    "parallel.traffic:record": "parallel.ranks:record_traffic",
    "results.records:Part": "results.parts:RecordPart",
    "results.records:of_study": "study.load",
    "results.records:parts_of": "results.parts",
    "study.config.jobs:TAKEN": "study.config.jobs:RESERVED_NAMES",
    "study.config.parameters:Checker": "study.config.parameters:ParameterChecker",
    "study.config.parameters:Named": "study.config.parameters:Dependencies",
    "study.config.schema:Keys": "study.config.schema:ConfigSection",
    "study.plan.fingerprint:tuning_variables": "study.runtimes.variables",
    "study.publish.verify:Say": "study.publish.verify:LinePrinter",
    "study.run.node:Start": "study.run.node:WorkerLaunch",
    "study.runtimes.commands:Access": "study.runtimes.commands:ContainerAccess",
    "study.steps:Plan": "study.steps:RunPlan",
    "study.steps:disk_trouble": "study.steps:write_error_message",
    "timing.clocks:default_clock": "timing.engine",
    "traces.analysis.findings:slowest_ranks": "traces.analysis.ranks",
    "traces.analyze:BINS": "traces.analysis.plot_data",
    "traces.event_model:read": "traces.analyze",
    "tuning.settings:candidates": "tuning.settings:candidate_settings",
    **{f"report.figures.plots:{name}": "report.style" for name in _COLOURS},
}
_REMOVED_PACKAGES = ("archive", "methods", "numerics", "numerics.sharded")
# The modules and packages that a name or a submodule has left.
_SOURCES = {old.rpartition(":" if ":" in old else ".")[0] for old in MOVED}


def install() -> None:
    sys.meta_path.insert(0, _Finder())


def find(module: str, name: str) -> Any:
    """The attribute `name` that `module` once had. The top level's path is the empty string."""
    submodule = f"{module}.{name}".lstrip(".")
    if new := MOVED.get(f"{module}:{name}"):
        home, _, renamed = new.partition(":")
        return getattr(import_module(f"torchrig.{home}"), renamed or name)
    if submodule in MOVED or submodule in _REMOVED_PACKAGES:
        return import_module(f"torchrig.{submodule}")
    # A module that has become a package of the same name still offers what it held.
    if module in MOVED and not name.startswith("_") and not find_spec(f"torchrig.{submodule}"):
        return getattr(import_module(f"torchrig.{MOVED[module]}"), name)
    path = f"torchrig.{module}".rstrip(".")
    raise AttributeError(f"module {path!r} has no attribute {name!r}")


class _Finder:
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if package != "torchrig" or not name or not (name in MOVED or name in _SOURCES):
            return None
        spec = PathFinder.find_spec(fullname, path)
        if spec and spec.origin:  # a folder with only a __pycache__ left in it has no origin
            spec.loader = _WithOldNames(name, spec.loader)  # type: ignore[assignment]
            return spec
        if name in MOVED:
            return ModuleSpec(fullname, _Alias(MOVED[name]))  # type: ignore[arg-type]
        return ModuleSpec(fullname, _RemovedPackage(name), is_package=True)  # type: ignore[arg-type]


class _Alias:
    """Loads an old path as the very module that has the new one."""

    def __init__(self, path: str) -> None:
        self.path = path

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(f"torchrig.{self.path}")


class _RemovedPackage(_Alias):
    """Loads an empty package, which holds the old paths below it."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(find, self.path)


class _WithOldNames:
    """Loads a module as usual, and lets it find the names that have left it."""

    def __init__(self, path: str, loader: Any) -> None:
        self._path, self._loader = path, loader

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._loader, attribute)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        vars(module)["__getattr__"] = partial(find, self._path)
