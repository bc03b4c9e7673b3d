"""Telling the runs of an experiment apart, and labelling each configuration by what is special about it."""

import re
from functools import partial
from pathlib import Path

from ccl_dist.core.config import Config
from ccl_dist.core.config_files import Settings, flat_settings, presets
from ccl_dist.core.run_folder import PLUGIN_CODE, WEIGHTS
from ccl_dist.core.storage import fingerprint
from ccl_dist.report.results import Run, grouped

CONDITIONS = ("data.skew", "eval.label_fraction", "data.known_fraction")
"""The settings that an experiment is run under. Their values stand side by side, and no rule selects among them."""
_CONTENTS = {
    "inputs": ("inputs", ("data.",)),
    WEIGHTS: ("weights", ("model.weights", "model.backbone", "model.encoder", "method")),
    "teacher": ("teacher", ("distill.", "method")),
    PLUGIN_CODE: ("code", ("loss.terms.", "model.encoder", "method")),
}
"""For each of a run's fingerprints, its key in a label, and the prefixes of the settings that would explain it."""
_DEFAULTS = flat_settings(Config())
_FOLDERS = re.compile(r"(?<![\w.])/\S*/")
"""Matches the folders of an absolute path, which a label leaves out."""


def is_users_name(name: str) -> bool:
    """Whether the user chose this value of the setting `name`, and it is neither a preset's nor the default."""
    return name != "run" and name not in presets()


def tell_apart(runs: list[Run]) -> None:
    """Add to the runs' `settings` what else differs between them: the user's names, and the content of their files.

    A path is no setting, since files move. But other content under the same settings makes another configuration, so
    each version of the content gets a number, as in `weights=2`.
    """
    if len({run.config.name for run in runs}) > 1:
        for run in runs:
            run.settings["name"] = run.config.name if is_users_name(run.config.name) else None
    for content, (key, prefixes) in _CONTENTS.items():
        for alike in grouped(runs, partial(_fingerprint_of_settings, prefixes)):
            _number_versions(alike, content, key)


def _fingerprint_of_settings(prefixes: tuple[str, ...], run: Run) -> str:
    return fingerprint({key: value for key, value in run.settings.items() if key.startswith(prefixes)})


def _number_versions(runs: list[Run], content: str, key: str) -> None:
    """If the runs differ in their fingerprint of `content`, give each its version's number as the setting `key`."""
    versions = grouped(runs, lambda run: run.folder.status()["fingerprints"].get(content))
    if len(versions) == 1:
        return
    for number, version in enumerate(versions, start=1):
        value = str(number)
        if content == "inputs":
            file = Path(version[0].config.data.path or "")
            value += f":{file.name}"
        for run in version:
            run.settings[key] = value


def label_of(own: Settings, everyone: list[Settings]) -> str:
    """Label a configuration with its name or method, and with the settings that set it apart from `everyone`.

    A value that most configurations of its name share goes without saying, unless it is one of the `CONDITIONS`.
    """
    name = own.get("name")
    namesakes = [settings for settings in everyone if settings.get("name") == name]
    varied = varied_keys(namesakes)
    words = [name or own["method"]]
    if name and "method" in varied:
        words.append(own["method"])
    for key in varied:
        if key == "method" or key not in own:
            continue
        value = str(own[key])
        values = _values(key, namesakes)
        values += [str(_DEFAULTS.get(key))] * (len(namesakes) - len(values))  # a method that ignores it has the default
        is_usual = 2 * values.count(value) > len(values)
        if key in CONDITIONS or not is_usual:
            words.append(f"{key}={_FOLDERS.sub('', value)}")
    return " ".join(words)


def varied_keys(everyone: list[Settings]) -> list[str]:
    """Return the keys that have more than one value among these configurations."""
    keys = dict.fromkeys(key for settings in everyone for key in settings)
    return [key for key in keys if len(set(_values(key, everyone))) > 1]


def _values(key: str, everyone: list[Settings]) -> list[str]:
    """Return the values of `key` among the configurations that use it.

    For the key of an added term or of an option, lacking the key counts as a value too.
    """
    is_in_open_map = key.count(".") > 1
    return [str(settings.get(key)) for settings in everyone if key in settings or is_in_open_map]
