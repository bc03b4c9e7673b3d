"""The typed config: a preset or a YAML file, then dotted overrides."""

from ccl_dist.config.loading import (
    CONFIGS,
    build_config,
    dump_config,
    flat_settings,
    load_config,
    parse_overrides,
    presets,
    read_settings,
    with_overrides,
)
from ccl_dist.config.schema import (
    ClusterConfig,
    Config,
    DataConfig,
    EvalConfig,
    LossConfig,
    ModelConfig,
    Recipe,
    TrainConfig,
    ViewsConfig,
)

__all__ = [
    "CONFIGS",
    "ClusterConfig",
    "Config",
    "DataConfig",
    "EvalConfig",
    "LossConfig",
    "ModelConfig",
    "Recipe",
    "TrainConfig",
    "ViewsConfig",
    "build_config",
    "dump_config",
    "flat_settings",
    "load_config",
    "parse_overrides",
    "presets",
    "read_settings",
    "with_overrides",
]
