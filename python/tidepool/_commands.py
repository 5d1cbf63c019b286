"""The program's commands as functions."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias

from tidepool._errors import InputError
from tidepool._functions import CallerFunctions
from tidepool._process import run_command
from tidepool._report import Callback, CommandReport
from tidepool._run import Run, holds_run
from tidepool._sections import Sections
from tidepool._settings import Settings

if sys.version_info >= (3, 11):
    from typing import Unpack
else:
    from typing_extensions import Unpack

PathLike: TypeAlias = str | os.PathLike[str]


def train(
    config: PathLike | None = None,
    *,
    out: PathLike | None = None,
    from_checkpoint: PathLike | None = None,
    callbacks: Sequence[Callback] = (),
    **sections: Unpack[Sections],
) -> Run:
    """Trains a model, or resumes the run that `out` holds, as `tidepool run` does.

    Args:
        config: A config file for the `sections` to change. If neither names a model, it is that of the run to continue.
        out: The run folder. The default is a new one under `runs/`.
        from_checkpoint: A checkpoint or a run to branch from.
        callbacks: Each is called with every step's metrics, and ends the run there by returning True.

    Raises:
        KeyboardInterrupt: After Ctrl-C, once the run has been saved.
    """
    if isinstance(callbacks, str) or not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise InputError("`callbacks` must be a list of functions")
    settings = Settings(sections, CallerFunctions())
    continues = from_checkpoint is not None or (out is not None and holds_run(Path(out)))
    uses_stored_config = continues and "model" not in settings.section("policy")
    arguments = _options(out=out, from_=from_checkpoint, no_config=config is None and not uses_stored_config)
    report = CommandReport([*arguments, *_config_arguments(config, settings)], callbacks)
    run_command("run", report, settings.functions, output=sys.stdout)
    # A run that had finished already has not started again.
    run = Run(report.folder or out or "")
    run._functions = settings.functions
    return run


def plan(
    config: PathLike | None = None,
    *,
    card: str | None = None,
    longest_context: bool = False,
    median_length: int | None = None,
    **sections: Unpack[Sections],
) -> dict[str, Any]:
    """Simulates a run without loading weights, and gives what `tidepool plan --json` prints.

    Args:
        config: A config file for the `sections` to change.
        card: The kind of GPU to plan for, such as "H100" or "8xH100". The default is this machine's device.
        longest_context: Whether to find the longest sequence that would fit, too.
        median_length: The median length of completions, for the estimate of what partial rollouts gain.
    """
    settings = Settings(sections, CallerFunctions())
    arguments = _options(
        json=True, devices=card, longest_context=longest_context, median_length=median_length, no_config=config is None
    )
    report = CommandReport([*arguments, *_config_arguments(config, settings)])
    return dict(json.loads(run_command("plan", report, settings.functions)))


def evaluate(
    run: PathLike | None = None,
    *,
    model: PathLike | None = None,
    samples: int | None = None,
    save: PathLike | None = None,
    **sections: Unpack[Sections],
) -> dict[str, dict[str, float]]:
    """Scores a model on held-out data, as `tidepool eval` does. Returns the figures of each source.

    Args:
        run: A run, its folder or a config file, for the `sections` to change.
        model: The model to score, in place of the run's or the config's.
        samples: How many completions of each prompt to sample too, for avg@k and pass@k.
        save: A new file for every completion, with its scores.
    """
    functions = CallerFunctions()
    functions.by_name |= run._functions.by_name if isinstance(run, Run) else {}
    settings = Settings(sections, functions)
    model = model or settings.section("policy").get("model")
    held_out = settings.section("data").get("eval")
    if run is None and not (model and held_out):
        raise InputError('with no run or config, give a `model` and `data={"eval": ...}`')
    if run is None and settings.sections.keys() & {"agent", "environment"}:
        settings.sections.setdefault("rewards", [])
    # `--data` leaves out the training rows that a run has held out. The settings add the other sources.
    first_path = held_out[0]["path"] if held_out else None
    arguments = _options(json=True, model=model, data=first_path, samples=samples, save=save)
    report = CommandReport([*arguments, *_config_arguments(run, settings)])
    return dict(json.loads(run_command("eval", report, functions))["sources"])


def export(
    run: PathLike,
    to: PathLike,
    *,
    merge: bool = False,
    unquantized_base: bool = False,
    dtype: Literal["f32", "bf16"] = "f32",
    base: PathLike | None = None,
) -> Path:
    """Writes a checkpoint, or a run's newest, as a Hugging Face model or a PEFT adapter. Returns its new folder.

    Args:
        merge: Whether to add LoRA adapters to the base model's weights, and write a whole model.
        unquantized_base: Whether to merge into the unquantised weights, and not those that were trained on.
        dtype: The number format of the weights.
        base: The base model's folder, if it has moved since the run.
    """
    arguments = _options(to=to, merge=merge, unquantized_base=unquantized_base, dtype=dtype, base=base)
    run_command("export", CommandReport([*arguments, "--", os.fspath(run)]), CallerFunctions())
    return Path(to).absolute()


def _options(**values: PathLike | int | None) -> list[str]:
    """The flags for `values`. None and False have none, and True has one with no value."""
    options = []
    for name, value in values.items():
        flag = f"--{name.rstrip('_').replace('_', '-')}"
        if value is True:
            options.append(flag)
        elif value is not None and value is not False:
            options.append(f"{flag}={os.fspath(value) if isinstance(value, os.PathLike) else value}")
    return options


def _config_arguments(config: PathLike | None, settings: Settings) -> list[str]:
    overrides = [f"--set={assignment}" for assignment in settings.assignments()]
    return overrides if config is None else [*overrides, "--", os.fspath(config)]
