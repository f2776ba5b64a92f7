"""Shows the analysis of profiler traces as findings, plots and tables."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torchrig.core.formatting import duration, signed_duration
from torchrig.features.profiler.traces import terminal
from torchrig.features.profiler.traces.analysis import differences, shapes
from torchrig.features.profiler.traces.analysis.findings import Analysis, file_name
from torchrig.features.profiler.views import trace_plots
from torchrig.report.document import Item, Plot, Section, Table, with_model_in_title
from torchrig.report.figures import plots

MOST_PICTURED = 16  # later traces get no plots, unless they are of a slowest rank


def sections(results: dict[str, list[Any]]) -> list[Section]:
    """Make a section for each comparison, each trace and each job's collectives."""
    verdicts = {(line["file"], line["rank"]): line["text"] for line in results["slowest_ranks"]}
    trace_sections = []
    for index, analysis in enumerate(results["traces"]):
        verdict = verdicts.get((analysis["file"], analysis["rank"]))
        with_plots = index < MOST_PICTURED or bool(verdict)
        trace_sections.append(_trace_section(analysis, verdict, with_plots=with_plots))
    if trace_sections:
        trace_sections[0].omitted += results["notes"] + results["skipped"]

    all_sections = [_comparison_section(comparison) for comparison in results["against"]]
    all_sections += trace_sections
    for job in results["collectives"]:
        title = f"Collectives of {job['job']}"
        all_sections.append(Section(title, items=list(collective_items(job))))
    if all_sections:
        all_sections[0].alarms = results["warnings"] + all_sections[0].alarms
    return all_sections


def _trace_section(analysis: Analysis, verdict: str | None, *, with_plots: bool) -> Section:
    heading = terminal.heading(analysis)
    section = Section(file_name(analysis), where=heading, alarms=analysis["warnings"])
    section.items += analysis["findings"]
    if verdict:
        section.items.append(verdict)

    for item in plots_and_tables(analysis):
        if isinstance(item, Table):
            section.items.append(item)
        elif with_plots:
            plot = replace(item, caption=f"{item.caption} From {heading}.")
            section.items.append(with_model_in_title(analysis["file"], plot))
    return section


def plots_and_tables(analysis: Analysis) -> Iterator[Plot | Table]:
    yield from trace_plots.all_plots(analysis)

    file = analysis["file"]
    if len(analysis["devices"]) > 1:
        yield Table(f"Devices of {file}", *terminal.devices_grid(analysis), shown=True)
    if analysis["phases"]:
        yield Table(f"Phases of {file}", *terminal.phases_grid(analysis), shown=True)
    if shapes.all_lines(analysis):
        yield shapes_table(analysis)

    facts = [[label, value] for label, value in terminal.facts(analysis).items()]
    if facts:
        yield Table(f"Summary of {file}", ["Quantity", "Value"], facts, labels=2, shown=True)

    top = terminal.top_lines(analysis)
    if analysis["top_kernels"]:
        headings = ["Kernel", "Launched by", "Time", "Calls"]
        body = [[line.name, line.launched_by, line.time, line.calls] for line in top]
        yield Table(f"Top kernels of {file}", headings, body, labels=2, shown=True)
    elif top:
        headings = ["Operator", "Self time", "Calls"]
        body = [[line.name, line.time, line.calls] for line in top]
        yield Table(f"Top operators of {file}", headings, body, shown=True)

    if analysis["steps"]:
        body = [[step["name"], duration(step["time_us"])] for step in analysis["steps"]]
        yield Table(f"Steps of {file}", ["Step", "Time"], body)


def shapes_table(analysis: Analysis) -> Table:
    title = f"Heaviest shapes of {analysis['file']}"
    return Table(title, *terminal.shapes_grid(analysis), labels=2, shown=True)


def collective_items(job: dict[str, Any]) -> Iterator[Item]:
    yield job["text"]
    if job["kinds"]:
        yield Table("Collectives across the ranks", *terminal.collectives_grid(job), shown=True)


def _comparison_section(comparison: dict[str, Any]) -> Section:
    axis = "Slower than the old run by"
    section = Section(comparison["title"], items=list(comparison["findings"]))
    section.items += location_tables(comparison, "The difference", old="Old", new="New")

    plot = module_plot(comparison, axis)
    if plot:
        section.items.append(plot)
    if comparison["parts"]:
        plot = plots.bars(
            "difference",
            caption=" ".join(comparison["findings"][:2]),
            rows=_difference_bars(comparison["parts"]),
            label=differences.title,
            axis=axis,
            title="The largest parts of a step's difference",
        )
        section.items.append(replace(plot, wide=True))

    for key, split_by in (("parts", "by operator and shape"), ("kernels", "by kernel")):
        if comparison[key]:
            grid = terminal.differences_grid(comparison[key], split_by)
            section.items.append(Table(f"The difference, {split_by}", *grid, shown=True))
    return section


def location_tables(comparison: dict[str, Any], title: str, old: str, new: str) -> list[Table]:
    """Lay out a comparison by phase and by module. `old` and `new` name its sides."""
    tables = []
    for attribute in ("phase", "module"):
        if comparison[f"{attribute}s"]:
            grid = terminal.locations_grid(comparison, attribute, old, new)
            tables.append(Table(f"{title}, by {attribute}", *grid, shown=True))
    return tables


def module_plot(comparison: dict[str, Any], axis: str) -> Plot | None:
    modules = comparison["modules"]
    if not modules:
        return None
    plot = plots.bars(
        "modules",
        caption=(
            f"The largest difference is in {modules[0]['name']}:"
            f" {signed_duration(modules[0]['difference_us'])} in a profiled step."
        ),
        rows=_difference_bars(modules),
        label=lambda line: line["name"],
        axis=axis,
        title="A step's difference, by module",
    )
    return replace(plot, wide=True)


def _difference_bars(lines: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        {"value": line["difference_us"] / 1e6, "unit": "s", "labels": line}
        for line in lines[: terminal.MOST_LINES]
    ]
