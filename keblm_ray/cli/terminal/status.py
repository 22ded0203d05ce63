"""What `keblm status` prints."""

from keblm_ray.cli.terminal.layout import new_table, print_table
from keblm_ray.runs.status import DONE, Status, describe_driver, describe_the_end, duration


def print_status(status: Status) -> None:
    print(describe_driver(status))
    if status.stages:
        numbers = ["step", "loss", "tokens/s", "time left", "restarts"]
        table = new_table(["stage", "state", "workers"], numbers)
        for name, stage in status.stages.items():
            is_cut_off = not status.is_alive and stage.state not in (*DONE, "failed")
            rate = None if is_cut_off else stage.tokens_per_second
            left = None if is_cut_off else stage.seconds_left
            table.add_row(
                name,
                "unfinished" if is_cut_off else stage.state,
                stage.workers,
                f"{stage.step:,}/{stage.steps:,}",
                "" if stage.loss is None else f"{stage.loss:.3f}",
                "" if rate is None else f"{rate:,.0f}",
                "" if left is None else duration(left),
                str(stage.restarts),
            )
        print()
        print_table(table)
    if status.is_alive and (end := describe_the_end(status.stages)):
        print(end)
    for name, stage in status.stages.items():
        if stage.state == "queued" and stage.waits_for and status.is_alive:
            print(f"{name} waits for {stage.waits_for}.")
        if stage.last_error:
            print(f"The last error of {name}: {stage.last_error}")
