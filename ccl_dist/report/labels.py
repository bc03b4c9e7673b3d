"""Telling the runs of an experiment apart, and labelling each configuration by what is special about it.

A configuration is the runs that differ only in their seed, and its label is its name in a report, such as
`ccl loss.temperature=0.1`. `Settings` are a flat dict by dotted key, without the keys that a run's method ignores.
A run's "fingerprints" are hashes, by name, of its data, its pretrained weights and the user's own code.
"""

import re
from functools import partial
from pathlib import Path

from ccl_dist.core.config import Config
from ccl_dist.core.config_files import Settings, flat_settings, presets
from ccl_dist.core.run_folder import PLUGIN_CODE, WEIGHTS
from ccl_dist.core.storage import fingerprint
from ccl_dist.report.results import Run, grouped

CONDITIONS = ("data.skew", "eval.label_fraction", "data.known_fraction")
"""The settings that change the problem, and not the method. A report shows all their values, and selects none."""
_CONTENTS = {
    "inputs": ("inputs", ("data.",)),
    WEIGHTS: ("weights", ("model.weights", "model.backbone", "model.encoder", "method")),
    "teacher": ("teacher", ("distill.", "method")),
    PLUGIN_CODE: ("code", ("loss.terms.", "model.encoder", "method")),
}
"""For the name of each fingerprint, its key in a label, and the prefixes of the settings that may change it.

Runs that differ in such a setting are told apart by that already, and need no number for their version of the content.
"""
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
    """Return a hash that is equal for runs that agree in all settings whose keys start with any of `prefixes`."""
    return fingerprint({key: value for key, value in run.settings.items() if key.startswith(prefixes)})


def _number_versions(runs: list[Run], content: str, key: str) -> None:
    """If the runs differ in the fingerprint named `content`, give each its version's number as the setting `key`.

    A version of the inputs also names its file, as in `inputs=2:loans.csv`.
    """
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
    """Label a configuration with its name or method, and with the settings that set it apart.

    `own` are its settings, and `everyone` has the settings of each configuration, itself included. A value that most
    configurations of its name share goes without saying, unless it is one of the `CONDITIONS`.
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
        without_the_key = len(namesakes) - len(values)  # their methods ignore it, so they count as having its default
        values += [str(_DEFAULTS.get(key))] * without_the_key
        is_majority = 2 * values.count(value) > len(values)
        if key in CONDITIONS or not is_majority:
            words.append(f"{key}={_FOLDERS.sub('', value)}")
    return " ".join(words)


def varied_keys(everyone: list[Settings]) -> list[str]:
    """Return the keys that have more than one value in `everyone`, which has each configuration's settings."""
    keys = dict.fromkeys(key for settings in everyone for key in settings)
    return [key for key in keys if len(set(_values(key, everyone))) > 1]


def _values(key: str, everyone: list[Settings]) -> list[str]:
    """Return, as text, the value of `key` in each of the configurations' settings that has it.

    For the key of an added term or of an option, lacking the key counts as a value too.
    """
    is_term_or_option = key.count(".") > 1  # as loss.terms.byol.weight, or data.options.year
    return [str(settings.get(key)) for settings in everyone if key in settings or is_term_or_option]
